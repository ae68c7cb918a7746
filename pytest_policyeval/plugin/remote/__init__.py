"""Code for workers on other machines belongs here, unless it is about Ray alone.

It checks that they have the controller's files and libraries, and translates paths for xdist's.
"""
