import os

# Between the reference's many small products, the threads of NumPy's BLAS would spin on the cores
# that the tests need. It reads this when NumPy is first imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
