"""The calls on files."""

import asyncio
import os
import random

import pytest

from rewarm import v1 as pb
from rewarm.errors import AlreadyExists, ResourceExhausted, RewarmError
from tests.worker.guest.harness import stream, wait_until

DATA = random.Random(0).randbytes(3 << 20)


async def get_reason(call):
    with pytest.raises(RewarmError) as raised:
        await call
    return raised.value.reason


async def test_a_new_file_and_its_parents_belong_to_the_images_user(start_box):
    box = await start_box(user="alice")
    file = await box.write("a/b/c", DATA, modify_time={"seconds": 5})
    assert file.modify_time.seconds == 5
    assert await box.output("stat -c %u:%a a a/b/c") == "1000:755\n1000:644"
    assert await box.read("/work/a/b/c", offset=7) == DATA[7:]


async def test_a_replaced_file_keeps_its_mode_and_owner_and_links_are_followed(box):
    await box.write("file", b"old", mode=0o4750, user="alice:staff")
    assert (await box.write("link", symlink_target="file")).type == pb.FILE_TYPE_SYMLINK
    await box.write("link", b"new")
    assert await box.output("stat -c %u:%g:%a file; cat file") == "1000:50:4750\nnew"
    response = await box.client.stat_file(pb.StatFileRequest(path="link"))
    assert response.file.symlink_target == "file"


async def test_an_empty_file_is_described(box):
    await box.write("empty")
    (response,) = [each async for each in box.client.read_file(pb.ReadFileRequest(path="empty"))]
    assert response.file.name == "empty"


@pytest.mark.parametrize("cut", ["cancel", "disconnect"])
async def test_a_write_that_is_cut_leaves_nothing(box, cut):
    async def requests():
        yield pb.WriteFileRequest(path="file", data=DATA)
        is_sent.set()
        await asyncio.Event().wait()

    async def is_clean():
        return await box.names(".") == ["file"]

    await box.write("file", b"old")
    is_sent = asyncio.Event()
    writing = asyncio.create_task(box.client.write_file(requests()))
    await is_sent.wait()
    if cut == "disconnect":
        await box.disconnect()
        await box.connect()
    writing.cancel()
    await wait_until(is_clean)
    assert await box.read("file") == b"old"


async def test_a_file_that_does_not_fit_leaves_nothing(start_box):
    box = await start_box(setup="mount -t tmpfs -o size=1m small tmp")
    with pytest.raises(ResourceExhausted):
        await box.write("/tmp/file", DATA)
    assert await box.names("/tmp") == []


async def test_a_mounted_file_is_written_in_place(start_box):
    box = await start_box(setup="touch work/file; seq 900000 >tmp/a; mount --bind tmp/a work/file")
    await box.write("file", DATA)
    assert await box.read("/tmp/a") == DATA
    assert await box.names(".") == ["file"]


async def test_a_large_file_takes_little_memory(box):
    def peak_kib():
        status = (box.root / "proc/1/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0])

    before = peak_kib()
    await box.client.write_file(stream(*[pb.WriteFileRequest(path="file", data=DATA)] * 30))
    responses = box.client.read_file(pb.ReadFileRequest(path="file"))
    assert sum([len(response.data) async for response in responses]) == 30 * len(DATA)
    assert peak_kib() - before < 16 << 10


async def test_errors_have_reasons_and_special_files_do_not_hang(box):
    await box.output("mkfifo fifo; ln -s loop loop")
    assert await get_reason(box.read("fifo")) == "NOT_A_REGULAR_FILE"
    assert await get_reason(box.write("fifo", b"x")) == "NOT_A_REGULAR_FILE"
    assert await get_reason(box.read("/dev/zero")) == "NOT_A_REGULAR_FILE"
    assert await get_reason(box.names("fifo")) == "NOT_A_DIRECTORY"
    assert await get_reason(box.read("missing")) == "FILE_NOT_FOUND"
    assert await get_reason(box.read("/tmp")) == "IS_A_DIRECTORY"
    assert await get_reason(box.write("/tmp")) == "IS_A_DIRECTORY"
    assert await get_reason(box.write("loop")) == "SYMLINK_LOOP"
    assert await get_reason(box.write("a" * 256)) == "INVALID_PATH"
    assert await get_reason(box.read("a\0b")) == "INVALID_REQUEST"
    assert await get_reason(box.remove("/work")) == "DIRECTORY_NOT_EMPTY"
    assert await get_reason(box.remove("/work/..", recursive=True)) == "INVALID_PATH"


async def test_any_name_is_listed_in_order(box):
    for name in (b"b\n", b"\xff", b"\xfe", b"-a"):
        (box.root / "work" / os.fsdecode(name)).touch()
    assert await box.names(".", page_size=1) == ["-a", "b\n", "\ufffd", "\ufffd"]


async def test_a_directory_that_exceeds_the_listing_budget_is_listed_whole(box):
    names = [f"{i:0250}" for i in range(35000)]
    (box.root / "work/file").touch()
    directory = os.open(box.root / "tmp", os.O_RDONLY)
    for name in random.Random(0).sample(names, len(names)):
        os.link("../work/file", name, src_dir_fd=directory, dst_dir_fd=directory)
    os.close(directory)
    assert await box.names("/tmp") == names


async def test_a_deep_tree_is_removed_without_following_links(box):
    await box.write("/tmp/kept")
    directory = os.open(box.root / "work", os.O_RDONLY)
    for _ in range(3000):
        os.symlink("/tmp", "link", dir_fd=directory)
        os.mkdir("deep", dir_fd=directory)
        parent, directory = directory, os.open("deep", os.O_RDONLY, dir_fd=directory)
        os.close(parent)
    os.close(directory)
    assert await box.remove("deep", recursive=True)
    assert not await box.remove("deep")
    assert await box.names("/tmp") == ["kept"]


async def test_making_a_directory_is_idempotent(box):
    request = pb.MakeDirectoryRequest(path="a/b/", mode=0o700, user="alice")
    assert (await box.client.make_directory(request)).created
    again = await box.client.make_directory(pb.MakeDirectoryRequest(path="a/b"))
    assert not again.created
    assert (again.file.mode, again.file.uid) == (0o700, 1000)
    with pytest.raises(AlreadyExists):
        await box.client.make_directory(pb.MakeDirectoryRequest(path="/etc/passwd"))


async def test_a_move_stays_on_one_file_system(box):
    await box.write("a", b"x")
    response = await box.client.move_file(pb.MoveFileRequest(path="a", new_path="/tmp/b"))
    assert response.file.name == "b"
    request = pb.MoveFileRequest(path="/tmp/b", new_path="/reports/b")
    assert await get_reason(box.client.move_file(request)) == "CROSS_DEVICE_MOVE"


async def test_a_users_link_gives_no_access_that_the_user_lacks(start_box):
    box = await start_box(user="alice", setup="chown 1000 work; mkdir -m 700 root")
    await box.write("/root/secret", b"x", user="root")
    links = "ln -s /etc/passwd file; ln -s /etc/new new; ln -s /etc etc; ln -s /root root"
    await box.output(f"{links}; ln -s /work/../etc around")
    client = box.client
    calls = [
        box.write("file", user="alice"),
        box.write("new"),
        box.write("etc/folder/new"),
        box.write("around/new"),
        box.write("etc/group", symlink_target="/work/group"),
        box.read("root/secret"),
        box.names("root"),
        box.remove("etc/passwd"),
        client.stat_file(pb.StatFileRequest(path="root/secret")),
        client.make_directory(pb.MakeDirectoryRequest(path="etc", user="alice")),
        client.make_directory(pb.MakeDirectoryRequest(path="etc/folder")),
        client.move_file(pb.MoveFileRequest(path="etc/passwd", new_path="mine")),
        client.move_file(pb.MoveFileRequest(path="file", new_path="etc/new")),
    ]
    assert await asyncio.gather(*map(get_reason, calls)) == ["FILE_ACCESS_DENIED"] * len(calls)


async def test_a_users_link_leads_wherever_the_user_could_go(start_box):
    box = await start_box(setup="chown 1000 work")
    await box.output("mkdir v1; ln -s v1 now; ln -s /tmp tmp; ln -s /etc etc", user="alice")
    await box.write("now/roots/a", b"old")
    await box.write("now/roots/a", b"1")
    await box.write("tmp/b", b"2")
    assert await box.output("cat v1/roots/a /tmp/b") == "12"
    assert b"alice" in await box.read("etc/passwd")


async def test_a_write_ends_in_the_folder_in_which_it_began(box):
    async def requests():
        yield pb.WriteFileRequest(path="a/file", data=DATA)
        await box.output("mv a b; ln -s /etc a")

    await box.client.write_file(requests())
    assert await box.names("b") == ["file"]


async def test_the_setuid_bit_does_not_pass_to_another_owner(box):
    await box.write("file", mode=0o6755, user="alice")
    assert (await box.write("file", user="root")).mode == 0o755
