from paddle_kernels._runtime.loading import open_library

answer = open_library(__name__, __file__).answer
