//! Finds a dictionary by its id, and expands frames with it.
//!
//! An item has no pointer to its store, so ids belong to the process, as pages do. Each thread keeps the dictionaries
//! that it has used, and so expanding writes nothing that is shared.
//!
//! Invariant: a store keeps a [`Dictionary`] for as long as any item that can still be read names it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use zstd::zstd_safe::{DCtx, DDict, DParameter, FrameFormat};

/// The most dictionaries that one store has. Each has a *place*, which its id tells.
pub const DICTIONARIES: usize = 4;
/// What a thread needs to expand values.
pub const EXPANDER_BYTES: usize = 96 << 10;
/// zstd copies in wide steps while it has this much room beyond the value.
const SLACK_BYTES: usize = 64;

static REGISTRY: Mutex<BTreeMap<u16, Arc<Prepared>>> = Mutex::new(BTreeMap::new());

thread_local! {
    static EXPANDER: RefCell<Expander> = RefCell::default();
}

fn registry() -> MutexGuard<'static, BTreeMap<u16, Arc<Prepared>>> {
    REGISTRY.lock().expect("nothing panics while it holds the registry")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DictionaryId(pub(super) u16);

impl DictionaryId {
    pub fn place(self) -> usize {
        usize::from(self.0) % DICTIONARIES
    }
}

struct Prepared {
    id: DictionaryId,
    tables: DDict<'static>,
    /// Set under the registry's lock, and so before any item can name another dictionary by the same id.
    is_dropped: AtomicBool,
}

/// While it exists, items may name it.
pub struct Dictionary(Arc<Prepared>);

impl Dictionary {
    pub fn new(bytes: &[u8], place: usize) -> Option<Self> {
        let (tables, mut registry) = (DDict::try_create(bytes)?, registry());
        let id = (place as u16..=u16::MAX).step_by(DICTIONARIES).find(|id| !registry.contains_key(id))?;
        let prepared = Arc::new(Prepared { id: DictionaryId(id), tables, is_dropped: AtomicBool::new(false) });
        registry.insert(id, Arc::clone(&prepared));
        Some(Self(prepared))
    }

    pub fn id(&self) -> DictionaryId {
        self.0.id
    }

    pub fn memory_bytes(&self) -> usize {
        self.0.tables.sizeof()
    }
}

impl Drop for Dictionary {
    fn drop(&mut self) {
        let mut registry = registry();
        self.0.is_dropped.store(true, Relaxed);
        registry.remove(&self.0.id.0);
    }
}

#[derive(Default)]
struct Expander {
    context: Option<DCtx<'static>>,
    dictionaries: [Option<Arc<Prepared>>; DICTIONARIES],
}

fn new_context() -> DCtx<'static> {
    let mut context = DCtx::create();
    context.set_parameter(DParameter::Format(FrameFormat::Magicless)).expect("zstd has this format");
    context
}

/// Appends the `len` bytes that a frame stands for.
pub(super) fn expand(id: DictionaryId, frame: &[u8], len: usize, out: &mut Vec<u8>) {
    EXPANDER.with_borrow_mut(|Expander { context, dictionaries }| {
        let kept = &mut dictionaries[id.place()];
        if kept.as_ref().is_none_or(|kept| kept.id != id || kept.is_dropped.load(Relaxed)) {
            *kept = registry().get(&id.0).cloned();
        }
        let (dictionary, start) = (kept.as_ref().expect("a dictionary outlives its items"), out.len());
        out.resize(start + len + SLACK_BYTES, 0);
        let context = context.get_or_insert_with(new_context);
        assert_eq!(context.decompress_using_ddict(&mut out[start..], frame, &dictionary.tables), Ok(len));
        out.truncate(start + len);
    });
}

/// Lets go of the dropped dictionaries that this thread has used, and with the last of them, of its context.
pub fn release_dropped_dictionaries() {
    EXPANDER.with_borrow_mut(|Expander { context, dictionaries }| {
        dictionaries.iter_mut().for_each(|kept| drop(kept.take_if(|kept| kept.is_dropped.load(Relaxed))));
        context.take_if(|_| dictionaries.iter().all(Option::is_none));
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_takes_no_more_than_is_counted_for_it() {
        assert!((EXPANDER_BYTES / 2..=EXPANDER_BYTES).contains(&new_context().sizeof()));
    }
}
