"""The benchmarks of ``jaximpute tune``, each of which runs in a subprocess."""
