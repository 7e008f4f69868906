import pytest

from baton.config import Config
from deploy.environment import cpu_worker_defaults, node_defaults
from deploy.errors import DeployError
from deploy.plan import Node, plan


def node(name="a", cores=8, gpus=0, free=None, address="127.0.0.1", **labels):
    return Node(name, address, cores, gpus, gpus if free is None else free, labels=labels)


def pool(replicas=1, ranks=1, share=1):
    return {"replicas": replicas, "gpu_share": share, "engine": {"tensor_parallel_size": ranks}}


def places(slots):
    return [(slot.role, "".join(node.id for node in slot.nodes), slot.gpus) for slot in slots]


def test_few_cores_never_block():
    slots = plan(Config(decode=pool(2, ranks=2)), [node(cores=1)])
    assert places(slots) == [("prefill", "a", 0), ("decode", "a", 0), ("decode", "a", 0)]


def test_cpu_workers_spread_and_spare_a_node_without_cores():
    slots = plan(Config(), [node("head", cores=0), node("a"), node("b")])
    assert places(slots) == [("prefill", "a", 0), ("decode", "b", 0)]


def test_the_cpu_platform_can_be_forced():
    assert [slot.gpus for slot in plan(Config(), [node(gpus=1)], force_cpu=True)] == [0, 0]


def test_an_exactly_sized_cluster_fits_large_workers_first():
    slots = plan(Config(prefill=pool(2), decode=pool(ranks=4)), [node("a", gpus=4), node("b", gpus=2)])
    assert places(slots) == [("decode", "a", 4), ("prefill", "b", 1), ("prefill", "b", 1)]


def group(size, ranks=1, **more):
    return {"engine": {"data_parallel_size": size, "tensor_parallel_size": ranks}, **more}


def test_a_group_takes_whole_nodes_in_the_order_of_its_ranks():
    nodes = [node("a", gpus=4, free=3), *(node(name, gpus=4) for name in "bc")]
    slots = plan(Config(prefill=group(2), decode=group(4, ranks=2)), nodes)
    assert places(slots) == [("decode", "bbcc", 2), ("prefill", "aa", 1)]


def test_a_pool_with_labels_chooses_first():
    config = Config(prefill=group(4), decode={"node_labels": {"fast": 1}})
    slots = plan(config, [node("a", gpus=4, fast="1"), node("b", gpus=4)])
    assert places(slots) == [("decode", "a", 1), ("prefill", "bbbb", 1)]


def test_shares_fill_a_gpu_exactly():
    assert len(plan(Config(prefill=pool(3, share=0.1), decode=pool(7, share=0.1)), [node(gpus=1)])) == 10


@pytest.mark.parametrize(
    ("config", "nodes", "expected"),
    [
        (
            Config(),
            [node(gpus=1)],
            r"need 2 GPUs \(prefill 1 x 1, decode 1 x 1\).* 1 free of 1\n.*share: 0.5`",
        ),
        (Config(decode=group(4)), [node(name, gpus=4, free=3) for name in "ab"], "takes 4 GPUs on each"),
        (Config(decode={"node_labels": {"pool": "d"}}), [node(pool="p")], "decode.node_labels.*found pool=p"),
        (Config(decode=pool(2)), [node(gpus=1)], "gpu_share: 0.33`"),
        (Config(), [node(gpus=2, free=0)], "0 free of 2\nAdd GPUs, or lower replicas"),
        (Config(decode=pool(ranks=3)), [node("a", gpus=2), node("b", gpus=2)], "cannot span nodes"),
        (Config(prefill=pool(share=0.6), decode=pool(2, share=0.6)), [node(gpus=2)], "nor a share span GPUs"),
    ],
)
def test_a_shortage_gives_the_numbers_and_the_fix(config, nodes, expected):
    with pytest.raises(DeployError, match=expected):
        plan(config, nodes)


@pytest.mark.parametrize(("cores", "exported", "threads"), [(9, None, "3"), (2, None, "1"), (9, "5", "5")])
def test_cpu_ranks_share_their_nodes_cores(monkeypatch, cores, exported, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if exported:
        monkeypatch.setenv("OMP_NUM_THREADS", exported)
    defaults = cpu_worker_defaults(node(cores=cores), ranks_on_node=3)
    assert (defaults["OMP_NUM_THREADS"], defaults["BATON_PLATFORM"]) == (threads, "cpu")
    assert defaults["UCX_NET_DEVICES"] == "lo"


def test_a_gpu_worker_on_a_network_keeps_its_platform_and_interfaces():
    assert node_defaults(node(gpus=2, address="192.0.2.1")) == {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "192.0.2.1",
    }
