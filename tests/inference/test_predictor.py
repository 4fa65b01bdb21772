import copy
import os
import pickle
import signal
import threading

import numpy as np
import pytest
from support.small_data import make_dense_config

import minidl


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_predicts_and_trains_independently_of_the_original(cli, clone):
    x = np.random.default_rng(0).normal(size=(60, 2))
    np.savez("set.npz", x=x, y=x[:, 0] > 0)
    model = minidl.train(make_dense_config(2, 2, epochs=2), "run", quiet=True)
    model_copy = clone(model)
    probabilities = model.predict(x).probabilities
    loss = model_copy.train_batch(x, x[:, 1] > 0)
    assert np.array_equal(model.predict(x).probabilities, probabilities)
    assert model.train_batch(x, x[:, 1] > 0) == loss
    assert np.array_equal(model.predict(x).probabilities, model_copy.predict(x).probabilities)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.posix
def test_a_fork_while_another_thread_predicts():
    model = minidl.build("digits")
    x = np.ones((500, 8, 8, 1))
    expected = model.forward(x[:2])
    is_done = threading.Event()

    def predict_until_done():
        while not is_done.is_set():
            model.forward(x)

    thread = threading.Thread(target=predict_until_done)
    thread.start()
    try:
        for _ in range(5):
            child_pid = os.fork()
            if child_pid == 0:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                os._exit(int(not np.allclose(model.forward(x[:2]), expected, atol=1e-5)))
            assert os.waitpid(child_pid, 0)[1] == 0
    finally:
        is_done.set()
        thread.join()
