"""What a network is, and the steps that it is lowered to, as data."""

from . import steps
from .axes import WHOLE_CLIP, History, Size, Span, causal_window, coarser, finer, origin
from .buffers import ALIGNMENT, Buffer, View, Views, first_view
from .program import Program, depth, lowest_size, output_size, sizes
from .rewrites import rewrite
from .stages import (
    Attention,
    Conv,
    Input,
    Modulate,
    Norm,
    Output,
    Pick,
    Picks,
    Pool,
    Skip,
    Stage,
    Upsample,
)
from .steps import Convolve, Copy, Emit, Job, Normalise, Step, StepBehaviour, derive_bytes
from .target import Target, stored_channels
from .time_taps import Recipe, recipe_for, time_runs, whole_recipe

__all__ = [
    "ALIGNMENT",
    "WHOLE_CLIP",
    "Attention",
    "Buffer",
    "Conv",
    "Convolve",
    "Copy",
    "Emit",
    "History",
    "Input",
    "Job",
    "Modulate",
    "Norm",
    "Normalise",
    "Output",
    "Pick",
    "Picks",
    "Pool",
    "Program",
    "Recipe",
    "Size",
    "Skip",
    "Span",
    "Stage",
    "Step",
    "StepBehaviour",
    "Target",
    "Upsample",
    "View",
    "Views",
    "causal_window",
    "coarser",
    "depth",
    "derive_bytes",
    "finer",
    "first_view",
    "lowest_size",
    "origin",
    "output_size",
    "recipe_for",
    "rewrite",
    "sizes",
    "steps",
    "stored_channels",
    "time_runs",
    "whole_recipe",
]
