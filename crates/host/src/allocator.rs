//! Keeps the agent's heap small and quick.
//!
//! musl's allocator packs blocks tightly and returns pages at once, but it maps and unmaps pages for the buffers of every
//! probe and call. So the agent's thread keeps the blocks that it frees for its next requests, until its work pauses.

#![expect(unsafe_code, reason = "allocators have no safe interface")]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    ptr::NonNull,
};

const ALIGN: usize = 16;
/// musl's size classes, in units of [`ALIGN`], so that a block is not rounded up twice.
const SLOTS: [u16; 41] = [
    1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 18, 20, 25, 31, 36, 42, 50, 63, 72, 84, 102, 127, 146, 170, 204, 255, 292,
    340, 409, 511, 584, 682, 818, 1023, 1169, 1364, 1637, 2047, 2340,
];
/// The place in [`SLOTS`] of the least that holds each number of units.
const CLASSES: [u8; SLOTS[SLOTS.len() - 1] as usize + 1] = {
    let (mut classes, mut units, mut class) = ([0; _], 0, 0);
    while units < classes.len() {
        if units > SLOTS[class] as usize {
            class += 1;
        }
        classes[units] = class as u8;
        units += 1;
    }
    classes
};
/// What musl uses of each slot.
const HEADER: usize = 4;
/// Enough for the probes of a full node, which fall due together.
const MOST_KEPT: usize = 4 << 20;

/// The system's allocator, behind a cache for the thread that has called [`keep_freed_blocks`].
pub struct Allocator;

/// A block in the cache. Its first bytes name the next one of its class.
type Link = Option<NonNull<u8>>;

struct Cache {
    lists: [Cell<Link>; SLOTS.len()],
    /// How many more bytes it may keep.
    room: Cell<usize>,
}

thread_local! {
    // It has no destructor, so using it never allocates.
    static CACHE: Cache = const { Cache { lists: [const { Cell::new(None) }; SLOTS.len()], room: Cell::new(0) } };
}

/// Call it once, on a thread that lasts as long as the process, and before any other starts.
pub fn keep_freed_blocks() {
    CACHE.with(|cache| cache.room.set(MOST_KEPT));
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes plain numbers, and locks the allocator itself.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // Setting this also stops glibc from raising it after each large block.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// Returns free pages to the kernel. It takes up to a few milliseconds: call it after a burst of work.
pub fn release_free_memory() {
    CACHE.with(|cache| {
        for class in (0..SLOTS.len()).map(Class) {
            while let Some(block) = cache.take(class) {
                // SAFETY: every block of a class came from `System` with its layout.
                unsafe { System.dealloc(block.as_ptr(), class.layout()) };
            }
        }
    });
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` touches only free blocks, and locks the allocator itself.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// An index into [`SLOTS`].
#[derive(Clone, Copy, PartialEq)]
struct Class(usize);

impl Class {
    /// `None` for a block that is not cached.
    fn of(layout: Layout) -> Option<Self> {
        let index = *CLASSES.get((layout.size() + HEADER).div_ceil(ALIGN))?;
        (layout.align() <= ALIGN.min(layout.size())).then_some(Self(index.into()))
    }

    fn size(self) -> usize {
        usize::from(SLOTS[self.0]) * ALIGN - HEADER
    }

    fn layout(self) -> Layout {
        // `System` takes a slow path for a block that is smaller than its alignment.
        let align = if self.0 == 0 { align_of::<Link>() } else { ALIGN };
        // SAFETY: both alignments are powers of two, and the size is small.
        unsafe { Layout::from_size_align_unchecked(self.size(), align) }
    }
}

impl Cache {
    fn take(&self, class: Class) -> Link {
        let block = self.lists[class.0].get()?;
        // SAFETY: `keep` wrote a link there, and nothing else has had the block since.
        self.lists[class.0].set(unsafe { block.cast::<Link>().read() });
        self.room.set(self.room.get() + class.size());
        Some(block)
    }

    /// Says whether there was room.
    ///
    /// # Safety
    ///
    /// The block has the layout of `class`, and nothing uses it any more.
    unsafe fn keep(&self, block: *mut u8, class: Class) -> bool {
        let Some(room) = self.room.get().checked_sub(class.size()) else { return false };
        self.room.set(room);
        // SAFETY: a block of any class is large enough for a link, and aligned for one.
        unsafe { block.cast::<Link>().write(self.lists[class.0].replace(NonNull::new(block))) };
        true
    }
}

// SAFETY: a block is freed with the layout that it was asked for with, so it is in the same class then, or in none. A
// class's layout is at least as large and as aligned as each that maps to it. A block is in at most one list, once.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let class = Class::of(layout);
        match class.and_then(|class| CACHE.with(|cache| cache.take(class))) {
            Some(block) => block.as_ptr(),
            // SAFETY: neither layout is empty.
            None => unsafe { System.alloc(class.map_or(layout, Class::layout)) },
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let class = Class::of(layout);
        // SAFETY: the caller gives the block up, and it came from `System` with this layout.
        unsafe {
            if !class.is_some_and(|class| CACHE.with(|cache| cache.keep(block, class))) {
                System.dealloc(block, class.map_or(layout, Class::layout));
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches that `size` makes a valid layout. A new block overlaps no live one, and no more is
        // copied than both hold.
        unsafe {
            let wanted = Layout::from_size_align_unchecked(size, layout.align());
            match (Class::of(layout), Class::of(wanted)) {
                (None, None) => System.realloc(block, layout, size),
                (old, new) if old == new => block,
                _ => {
                    let moved = self.alloc(wanted);
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(block, layout.size().min(size));
                        self.dealloc(block, layout);
                    }
                    moved
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn room() -> usize {
        CACHE.with(|cache| cache.room.get())
    }

    #[test]
    fn a_class_is_the_least_that_holds_the_layout() {
        for (size, align) in (1..40_000).flat_map(|size| [1, 8, 16, 64].map(|align| (size, align))) {
            let Some(class) = Class::of(Layout::from_size_align(size, align).unwrap()) else { continue };
            assert!(class.size() >= size && class.layout().align() >= align, "{size} {align}");
            assert!(class.0 == 0 || Class(class.0 - 1).size() < size, "{size}");
        }
    }

    #[test]
    fn only_a_thread_that_has_asked_keeps_blocks_and_only_so_many() {
        let layout = Layout::new::<[u8; 30_000]>();
        let free_many = || {
            // SAFETY: each block is freed once, with its layout.
            [(); 200]
                .map(|()| unsafe { Allocator.alloc(layout) })
                .map(|block| unsafe { Allocator.dealloc(block, layout) })
        };
        free_many();
        assert!(CACHE.with(|cache| cache.lists.iter().all(|list| list.get().is_none())));
        keep_freed_blocks();
        free_many();
        assert!(room() < 33_000);
        release_free_memory();
        assert_eq!(room(), MOST_KEPT);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        /// Each step resizes one of eight blocks, which is filled with its own number.
        #[test]
        fn blocks_keep_their_bytes(steps in prop::collection::vec((0..8_u8, 1..250_usize, 0..9_u32), 1..100)) {
            keep_freed_blocks();
            // SAFETY: each block is used within its size, and resized and freed with its layout.
            unsafe {
                let mut blocks = [0, 1, 2, 3, 4, 5, 6, 7].map(|number| {
                    let layout = Layout::from_size_align(1, 1 << number).unwrap();
                    let block = Allocator.alloc(layout);
                    block.write(number);
                    (block, layout)
                });
                for (number, size, shift) in steps {
                    let ((block, layout), size) = (&mut blocks[usize::from(number)], size << shift);
                    *block = Allocator.realloc(*block, *layout, size);
                    prop_assert_eq!(block.addr() % layout.align(), 0);
                    let kept = std::slice::from_raw_parts(*block, size.min(layout.size()));
                    prop_assert!(kept.iter().all(|byte| *byte == number));
                    block.write_bytes(number, size);
                    *layout = Layout::from_size_align(size, layout.align()).unwrap();
                }
                for (block, layout) in blocks {
                    Allocator.dealloc(block, layout);
                }
            }
            release_free_memory();
            prop_assert_eq!(room(), MOST_KEPT);
        }
    }
}
