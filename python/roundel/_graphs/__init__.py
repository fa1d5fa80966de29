"""The collectives as operations of TensorFlow and of JAX, whose graphs reach the core without Python."""
