import threadpoolctl

from jaxtl._src.running.threads import one_blas_thread


def counts():
    return {v["num_threads"] for v in threadpoolctl.threadpool_info() if v["user_api"] == "blas"}


def test_the_last_to_leave_restores_the_threads():
    first, second = one_blas_thread(), one_blas_thread()
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = counts()
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert 1 in counts() and 2 in before
        second.__exit__(None, None, None)
        assert counts() == before
