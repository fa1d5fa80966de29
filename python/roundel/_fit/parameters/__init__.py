"""The parameters of estimators and models: declaring, checking and saving them."""
