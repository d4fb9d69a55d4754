//! The system's users. Only the C library knows every source of them, and changes the user of all threads.

use std::ffi::{CStr, CString};
use std::io;
use std::mem::MaybeUninit;

use libc::{c_char, c_int, passwd};

/// Far more than any one entry of the user database takes.
const ENTRY_BYTES: usize = 1 << 16;

pub struct User {
    name: CString,
    id: libc::uid_t,
    group: libc::gid_t,
}

impl User {
    pub fn with_name(name: &str) -> io::Result<Option<Self>> {
        let name = CString::new(name)?;
        // SAFETY: `name` ends with a NUL, and the other arguments are as `find` promises.
        Self::find(|entry, text, found| unsafe { libc::getpwnam_r(name.as_ptr(), entry, text, ENTRY_BYTES, found) })
    }

    pub fn with_id(id: u32) -> io::Result<Option<Self>> {
        // SAFETY: the arguments are as `find` promises.
        Self::find(|entry, text, found| unsafe { libc::getpwuid_r(id, entry, text, ENTRY_BYTES, found) })
    }

    /// `look_up` is given room for an entry, for `ENTRY_BYTES` of its strings, and for a pointer to it.
    fn find(look_up: impl FnOnce(*mut passwd, *mut c_char, *mut *mut passwd) -> c_int) -> io::Result<Option<Self>> {
        let (mut entry, mut text, mut found) = (MaybeUninit::uninit(), vec![0; ENTRY_BYTES], std::ptr::null_mut());
        match look_up(entry.as_mut_ptr(), text.as_mut_ptr(), &mut found) {
            // SAFETY: after a success `found` is null or points at `entry`, which has been filled in. Its name is a
            // string with a NUL in `text`. Both are still alive.
            0 => Ok(unsafe {
                found.as_ref().map(|entry| Self {
                    name: CStr::from_ptr(entry.pw_name).to_owned(),
                    id: entry.pw_uid,
                    group: entry.pw_gid,
                })
            }),
            error => Err(io::Error::from_raw_os_error(error)),
        }
    }

    /// Makes the process run as this user, with this user's groups.
    pub fn assume(&self) -> io::Result<()> {
        // The user goes last, because changing groups needs root.
        // SAFETY: the name ends with a NUL and outlives the call; the other arguments are integers.
        let has_worked = unsafe {
            libc::initgroups(self.name.as_ptr(), self.group) == 0
                && libc::setgid(self.group) == 0
                && libc::setuid(self.id) == 0
        };
        if has_worked { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}
