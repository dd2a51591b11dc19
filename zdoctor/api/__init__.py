"""The library functions, one module each. The command line is a thin layer over them."""
