//! What the process holds: heap, threads and descriptors.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, fs};

use crate::wait_until;

static BYTES: AtomicUsize = AtomicUsize::new(0);
static BLOCKS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.fetch_add(layout.size(), Relaxed);
        BLOCKS.fetch_add(1, Relaxed);
        // SAFETY: by the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        BYTES.fetch_sub(layout.size(), Relaxed);
        BLOCKS.fetch_sub(1, Relaxed);
        // SAFETY: by the caller.
        unsafe { System.dealloc(block, layout) }
    }
}

pub struct Usage {
    pub bytes: usize,
    pub blocks: usize,
    threads: usize,
    descriptors: usize,
}

impl Usage {
    pub fn now() -> Self {
        let threads = fs::read_dir("/proc/self/task").unwrap().count();
        // On Linux the library makes no pipe, but a sanitizer opens two to its symbolizer at any time.
        let targets = fs::read_dir("/proc/self/fd").unwrap().flat_map(|entry| fs::read_link(entry?.path()));
        let descriptors = targets.filter(|target| !target.to_string_lossy().starts_with("pipe:")).count();
        Self { bytes: BYTES.load(Relaxed), blocks: BLOCKS.load(Relaxed), threads, descriptors }
    }

    /// Waits until threads and descriptors are back to these counts, and gives the usage then.
    pub fn settled(&self) -> Self {
        wait_until("the threads have ended", || Self::now().threads <= self.threads);
        wait_until("the descriptors are closed", || Self::now().descriptors <= self.descriptors);
        Self::now()
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bytes, blocks, threads, descriptors } = self;
        write!(f, "{bytes} bytes in {blocks} blocks, {threads} threads, {descriptors} descriptors")
    }
}
