//! Memory that processes share through a descriptor. It has no name, so it goes with its last user.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

pub(crate) use rustix::param::page_size;

/// Makes empty memory that can grow and that nobody can shrink.
pub(crate) fn create() -> io::Result<OwnedFd> {
    let fd = rustix::fs::memfd_create("libpubsub", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(fd)
}

/// The new part takes no memory until it is [committed](commit).
pub(crate) fn grow(fd: BorrowedFd<'_>, len: usize) -> io::Result<()> {
    // Past this limit the system would answer with a fatal signal.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(rustix::fs::ftruncate(fd, len as u64)?)
}

/// Takes the memory for a range now, so that a lack of it is an error and not a fault.
pub(crate) fn commit(fd: BorrowedFd<'_>, offset: usize, len: usize) -> io::Result<()> {
    Ok(rustix::io::retry_on_intr(|| rustix::fs::fallocate(fd, FallocateFlags::KEEP_SIZE, offset as u64, len as u64))?)
}

/// Gives a range's memory back to the system.
pub(crate) fn release(fd: BorrowedFd<'_>, offset: usize, len: usize) {
    let _ =
        rustix::fs::fallocate(fd, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset as u64, len as u64);
}

/// How much of another process's memory can be read without a fault, now and later: none, unless it cannot shrink.
pub(crate) fn lasting_len(fd: BorrowedFd<'_>) -> usize {
    let is_sealed = rustix::fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    rustix::fs::fstat(fd).ok().filter(|_| is_sealed).and_then(|stat| stat.st_size.try_into().ok()).unwrap_or(0)
}

/// A mapped range. A forked child does not inherit it, and must neither use nor drop this.
pub(crate) struct Mapping(NonNull<[u8]>);

// SAFETY: it only holds an address range, which any thread may unmap.
unsafe impl Send for Mapping {}
// SAFETY: it hands out only a raw pointer.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// `offset` is a multiple of the page size.
    pub fn new(fd: BorrowedFd<'_>, offset: usize, len: usize, is_writable: bool) -> io::Result<Self> {
        let access = if is_writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the system chooses an unused address, and the advice is about that same new range.
        unsafe {
            let start = rustix::mm::mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, fd, offset as u64)?;
            let mapping = Self(NonNull::slice_from_raw_parts(NonNull::new_unchecked(start.cast()), len));
            rustix::mm::madvise(start, len, Advice::LinuxDontFork)?;
            Ok(mapping)
        }
    }

    /// The start of the `len` bytes at `offset`, if they are all mapped.
    #[inline(always)]
    pub fn range(&self, offset: usize, len: usize) -> Option<NonNull<u8>> {
        // SAFETY: the offset is inside the mapping.
        (offset.checked_add(len)? <= self.0.len()).then(|| unsafe { self.0.cast::<u8>().add(offset) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own, and its pointers are not used past its life.
        let _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}
