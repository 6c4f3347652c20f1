"""The functions that ``ensemble_plugins`` exports, and that the command line calls.

Each imports its host when it is called, so that naming one needs none.
"""
