"""TensorFlow's GPU memory."""

import keras

from paceline.keras._flavours import default_keras


def contain_tf_gpu_mem_usage() -> None:
    """Make TensorFlow take GPU memory as it needs it, and not all of it at the start.

    Does nothing on another backend, or without a GPU. Raises RuntimeError if TensorFlow has already
    taken the GPUs.

    >>> contain_tf_gpu_mem_usage()
    """
    if default_keras() is keras and keras.backend.backend() != "tensorflow":
        return
    import tensorflow as tf

    for gpu in tf.config.list_physical_devices("GPU"):
        try:
            tf.config.experimental.set_memory_growth(gpu, True)
        except RuntimeError as error:
            raise RuntimeError(
                "contain_tf_gpu_mem_usage() was called too late: TensorFlow has already taken the "
                "GPUs. Call it before making any tensor or model"
            ) from error
