"""The console, threads, the process and the hardware."""
