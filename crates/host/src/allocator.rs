//! How the agent's heap is kept small and quick, with glibc and with musl.

#![expect(unsafe_code, reason = "allocators have no safe interface")]

/// A block of this size gets pages of its own, which go back to the kernel when it is freed.
const LARGE: usize = 128 << 10;

/// Has glibc keep one arena for all threads, and give large blocks back at once. Call it before any thread starts.
pub fn tune() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes plain numbers, and locks the allocator itself.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // Setting this also stops glibc from raising it after each large block.
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE as libc::c_int);
    }
}

/// Returns glibc's free pages to the kernel. It takes up to a few milliseconds: call it after a burst of work.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` touches only free blocks, and locks the allocator itself.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// musl's own allocator maps and unmaps pages for the buffers of every probe and call, so it gets only large blocks.
#[cfg(target_env = "musl")]
mod musl {
    use std::alloc::{GlobalAlloc, Layout, System};

    use dlmalloc::GlobalDlmalloc;

    use super::LARGE;

    #[global_allocator]
    static ALLOCATOR: BySize = BySize;

    struct BySize;

    fn allocator_for(size: usize) -> &'static dyn GlobalAlloc {
        if size < LARGE { &GlobalDlmalloc } else { &System }
    }

    // SAFETY: a block is freed with the size that it was allocated with, so it goes back to the allocator that it came
    // from. All else is the contract of the caller and of those two.
    unsafe impl GlobalAlloc for BySize {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            // SAFETY: the caller's contract is passed on.
            unsafe { allocator_for(layout.size()).alloc(layout) }
        }

        unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
            // SAFETY: likewise.
            unsafe { allocator_for(layout.size()).dealloc(block, layout) }
        }

        unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
            // SAFETY: the caller vouches that `size` makes a valid layout. A new block overlaps no live one, and no
            // more is copied than both hold.
            unsafe {
                if (layout.size() < LARGE) == (size < LARGE) {
                    return allocator_for(size).realloc(block, layout, size);
                }
                let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                if !moved.is_null() {
                    moved.copy_from_nonoverlapping(block, layout.size().min(size));
                    self.dealloc(block, layout);
                }
                moved
            }
        }
    }
}
