"""The C++ header.

source.py   the support code, then the class
members.py  a member for each method
tables.py   the interface, for the support code
text.py     literals
support/    the code that every header starts with
"""
