"""A copy of a `tf.data.Dataset` for a trial, which leaves the original's shuffling where it is."""

from typing import Any


def is_reshuffled(data: Any) -> bool:
    """Whether each pass over it moves a generator on, which nothing can set back."""
    if not (hasattr(data, "_variant_tensor") and hasattr(data, "_inputs")):
        return False
    return getattr(data, "_reshuffle_each_iteration", False) or any(
        map(is_reshuffled, data._inputs())
    )


def fresh_copy(data: Any) -> Any:
    """Every such copy gives the same batches. Any other data is returned as it is."""
    if not is_reshuffled(data):
        return data
    import tensorflow as tf

    try:
        text = data._as_serialized_graph(
            external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE
        )
        graph = tf.compat.v1.GraphDef.FromString(text.numpy())
        _unshare_generators(graph, tf)
        made = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    except tf.errors.OpError as error:
        raise ValueError(
            "tune: the trials would change how this data set is shuffled, and it cannot be copied, "
            "as one that holds over 2 GB cannot. Pass the arrays themselves"
        ) from error
    return tf.data.experimental.from_variant(made, data.element_spec)


def _unshare_generators(graph: Any, tf: Any) -> None:
    """Of the two shuffling operations, the first version keeps a generator of its own."""
    nodes = {each.name: each for each in graph.node}
    for shuffle in (each for each in graph.node if each.op == "ShuffleDatasetV3"):
        shuffle.op = "ShuffleDataset"
        del shuffle.input[4]
        seeds = [nodes[name].attr["value"].tensor for name in shuffle.input[2:4]]
        if not any(map(tf.make_ndarray, seeds)):  # Two zeros ask for a random seed.
            seeds[0].CopyFrom(tf.make_tensor_proto(1, tf.int64))
