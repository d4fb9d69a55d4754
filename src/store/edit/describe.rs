//! Telling replicas of a change to part of a value, so that the whole item need not be sent.

use super::entry::{Announcement, Entry};
use crate::clock::Now;
use crate::store::effect::{Edit, Effect};
use crate::store::item::Item;

/// Whether the changes now being made were described, and so have to be ended with [`Entry::end_edit`].
#[must_use]
pub struct Description(bool);

impl Entry<'_> {
    #[inline(always)]
    pub(in crate::store) fn is_recorded(&self) -> bool {
        self.local.recorder.is_some()
    }

    /// Says what the changes from here to [`Self::end_edit`] come to.
    #[inline(always)]
    pub(in crate::store) fn begin_edit<'e>(&mut self, edit: impl FnOnce() -> Edit<'e>) -> Description {
        Description(self.is_recorded() && self.describe(&Effect::Edit(edit())))
    }

    pub(in crate::store) fn describe(&mut self, effect: &Effect<(Item, Now)>) -> bool {
        let recorder = self.local.recorder.as_mut();
        recorder.is_some_and(|recorder| recorder.describe(self.key, self.slot.item(), effect))
    }

    #[inline(always)]
    pub(in crate::store) fn end_edit(&mut self, Description(is_described): Description) {
        if is_described {
            self.local.recorder.iter_mut().for_each(|recorder| recorder.end_description());
            if self.announcement == Announcement::Made {
                self.announcement = Announcement::Described;
            }
        }
    }

    /// For a change of layout alone, after a change of value. A replica has its own layout.
    #[inline(always)]
    pub(in crate::store) fn relayout(&mut self, change: impl FnOnce(&mut Self)) {
        let was_described = self.announcement == Announcement::Described;
        if was_described {
            self.announcement = Announcement::Made;
        }
        change(self);
        if was_described {
            self.announcement = Announcement::Described;
        }
    }
}
