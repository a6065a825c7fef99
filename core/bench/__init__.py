"""The test bench. Inspecting, comparing, a batch and a suite are all one kind of run: cases under variants."""
