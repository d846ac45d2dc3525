"""The fast path's sampler. It is imported only when taken, since a CPU build of torch comes without Triton."""
