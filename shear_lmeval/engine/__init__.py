"""Continuous batching over a Hugging Face model: token ids in, token ids out."""

from shear_lmeval.engine.engine import Engine
from shear_lmeval.engine.interface import Counts, Stepper
from shear_lmeval.engine.request import Ban, Job, Request, Sampling, Span, Tap

__all__ = ["Ban", "Counts", "Engine", "Job", "Request", "Sampling", "Span", "Stepper", "Tap"]
