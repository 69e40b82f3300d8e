import pytest
import torch

from dflash_pipeline.common.workers import host_memory
from dflash_pipeline.common.workers.host_memory import UploadPool, host_buffer, upload_beside_work
from dflash_pipeline.train.run.snapshot import Snapshot
from support.trainers import first_pack, make_trainer

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda:0")
BUSY_CYCLES = 10**9  # about half a second


def test_a_buffer_is_pinned_and_a_copy_to_it_does_not_block():
    values = torch.arange(1_000_003, device=GPU)
    for _ in range(3):  # the same addresses are likely to be pinned again
        buffer = host_buffer(values.shape, values.dtype, GPU)
        assert buffer.is_pinned()
        torch.cuda._sleep(BUSY_CYCLES)
        buffer.copy_(values, non_blocking=True)
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        assert buffer.equal(values.cpu())
        del buffer


def test_a_pools_buffer_is_not_overwritten_before_a_busy_gpu_has_copied_it():
    pool = UploadPool(GPU)
    addresses = set()
    uploaded = []
    for number in range(3):
        buffer = pool.take(1_000_003).fill_(number)
        addresses.add(buffer.data_ptr())
        torch.cuda._sleep(BUSY_CYCLES)
        uploaded.append(buffer.to(GPU, non_blocking=True))
        del buffer
    assert len(addresses) == 1
    assert [tensor.unique().tolist() for tensor in uploaded] == [[0], [1], [2]]


def test_uploads_overtake_a_busy_gpu_and_do_not_overwrite_what_it_has_yet_to_read():
    pool = UploadPool(GPU)
    sources = [pool.take(10**7).fill_(number) for number in range(4)]
    upload_beside_work(sources[0], GPU).max()  # loading a kernel may wait for the GPU
    torch.cuda._sleep(BUSY_CYCLES)
    seen = [upload_beside_work(source, GPU).max() for source in sources]
    host_memory._upload_stream(GPU).synchronize()
    assert not torch.cuda.current_stream().query()
    assert [int(value) for value in seen] == [0, 1, 2, 3]


def test_packs_and_snapshots_are_pinned_and_a_snapshot_takes_no_gpu_memory(cache):
    trainer = make_trainer(cache, device="cuda:0")
    pack = first_pack(trainer)
    assert all(tensor.is_pinned() for tensor in (pack.entries, pack.ids, pack.positions, *pack.blocks))
    tensors = trainer.tensors()
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    snapshot = Snapshot(tensors, GPU)
    assert torch.cuda.max_memory_allocated() == held
    assert all(copy.is_pinned() and copy.equal(tensors[key].cpu()) for key, copy in snapshot.tensors.items())
