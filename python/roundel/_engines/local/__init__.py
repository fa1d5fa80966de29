"""Fresh processes, on this machine or over ssh."""
