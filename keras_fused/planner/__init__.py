"""Turns a graph into a plan. It is the only place that decides what runs where.

It reads nothing but its arguments, so a plan for any GPU can be made on any machine.
"""

from keras_fused.planner.cost.memory import kept_bytes, peak_bytes
from keras_fused.planner.passes.segments import Budget
from keras_fused.planner.pipeline import plan, plan_gradients
from keras_fused.planner.target import Target
