//! Low-latency collectives and gradient buckets.
