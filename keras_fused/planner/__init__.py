"""Turns a graph into a plan. It is the only place that decides what runs where.

It reads nothing but its arguments, so a plan for any GPU can be made on any machine.
"""

from keras_fused.planner.rules import plan
from keras_fused.planner.target import Target
