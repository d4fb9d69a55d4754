//! Lua's table of strings. These three functions take the place of its `lstring.c`, which the linker then leaves out.
//!
//! Lua hashes at most 32 bytes of a string, so long strings that differ elsewhere share one chain, and making each of
//! them takes longer than the last. Here every byte counts.

use std::ffi::{c_int, c_void};
use std::hash::{BuildHasher, Hasher};
use std::ptr::{null_mut, slice_from_raw_parts_mut};

use foldhash::fast::FixedState;
use mlua_sys::LUA_TSTRING;

use super::layout::{State, StringHeader, luaM_realloc_};
use super::runtime;
use super::value::Str;

const WHITE_BITS: u8 = 0b11;

/// Lua hashes every byte of a string that is shorter than this.
const LONG_BYTES: usize = 32;

/// Chooses a string's bucket.
#[cfg_attr(not(debug_assertions), inline(always))]
fn hash(bytes: &[u8]) -> u32 {
    let mut hasher = FixedState::with_seed(0).build_hasher();
    hasher.write(bytes);
    hasher.finish() as u32
}

/// Lua's own hash, which is slow. A short string has it in its header, for tables to use, so that a table with short keys
/// is walked in the same order as in Redis.
fn lua_hash(bytes: &[u8]) -> u32 {
    let mix = |hash: u32, &byte: &u8| hash ^ (hash << 5).wrapping_add(hash >> 2).wrapping_add(byte.into());
    bytes.iter().rfold(bytes.len() as u32, mix)
}

/// Calling `memcmp` would cost more than comparing a short string.
#[cfg_attr(not(debug_assertions), inline(always))]
fn is_same(a: &[u8], b: &[u8]) -> bool {
    #[inline]
    fn ends_agree<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        a.first_chunk::<N>() == b.first_chunk() && a.last_chunk::<N>() == b.last_chunk()
    }
    a.len() == b.len()
        && match a.len() {
            0 => true,
            1..4 => ends_agree::<1>(a, b) && a[a.len() / 2] == b[a.len() / 2],
            4..8 => ends_agree::<4>(a, b),
            8..16 => ends_agree::<8>(a, b),
            16..LONG_BYTES => ends_agree::<16>(a, b),
            _ => a == b,
        }
}

/// The one string with these bytes. At the memory limit it raises Lua's error.
///
/// # Safety
/// `state` must be a live state, and `start` the first of `len` bytes.
#[unsafe(export_name = "luaS_newlstr")]
pub unsafe extern "C-unwind" fn intern(state: *mut State, start: *const u8, len: usize) -> *mut StringHeader {
    // SAFETY: the number of buckets is a power of two, and each holds a chain of live strings: the collector never
    // pauses within a cycle, so none is waiting to be swept. The new block has room for the header, the bytes and a
    // zero. If allocating it raises an error, nothing has changed, and this frame owns nothing.
    unsafe {
        let bytes = if len == 0 { &[] } else { std::slice::from_raw_parts(start, len) };
        let (global, hash) = ((*state).global, hash(bytes));
        let bucket_count = (*global).string_bucket_count;
        let bucket = (*global).string_buckets.add(hash as usize & (bucket_count as usize - 1));
        let mut string = *bucket;
        while !string.is_null() {
            if (len < LONG_BYTES || (*string).hash == hash) && is_same(Str::new(string).bytes(), bytes) {
                return string;
            }
            string = (*string).next;
        }
        string = luaM_realloc_(state, null_mut(), 0, size_of::<StringHeader>() + len + 1).cast();
        let hash = if len < LONG_BYTES { lua_hash(bytes) } else { hash };
        let colour = (*global).current_white & WHITE_BITS;
        string.write(StringHeader { next: *bucket, tag: LUA_TSTRING as u8, colour, keyword: 0, hash, len });
        let text = string.add(1).cast::<u8>();
        if len > 0 {
            text.copy_from_nonoverlapping(start, len);
        }
        text.add(len).write(0);
        *bucket = string;
        (*global).string_count += 1;
        if (*global).string_count > bucket_count as u32 {
            resize(state, bucket_count * 2);
        }
        string
    }
}

/// It never raises an error, since the collector calls it. Near the memory limit the chains just grow longer.
///
/// # Safety
/// `state` must be a live state whose strings are not being swept, and `bucket_count` a power of two.
#[unsafe(export_name = "luaS_resize")]
unsafe extern "C-unwind" fn resize(state: *mut State, bucket_count: c_int) {
    const BUCKET_BYTES: usize = size_of::<*mut StringHeader>();
    // SAFETY: the allocation has room, so it does not raise. It is zeroed before it is read. Each old chain is of live
    // strings, and the old array is freed with the size that it was allocated with.
    unsafe {
        let (global, count) = ((*state).global, bucket_count as usize);
        if !runtime(state).heap.has_room(count * BUCKET_BYTES) {
            return;
        }
        let (old, old_count) = ((*global).string_buckets, (*global).string_bucket_count as usize);
        let new = luaM_realloc_(state, null_mut(), 0, count * BUCKET_BYTES).cast::<*mut StringHeader>();
        new.write_bytes(0, count);
        let buckets = &mut *slice_from_raw_parts_mut(new, count);
        for at in 0..old_count {
            let mut string = *old.add(at);
            while !string.is_null() {
                let hash = if (*string).len < LONG_BYTES { hash(&Str::new(string)) } else { (*string).hash };
                let next_in_new = std::mem::replace(&mut buckets[hash as usize & (count - 1)], string);
                string = std::mem::replace(&mut (*string).next, next_in_new);
            }
        }
        luaM_realloc_(state, old.cast(), old_count * BUCKET_BYTES, 0);
        ((*global).string_buckets, (*global).string_bucket_count) = (new, bucket_count);
    }
}

/// Only userdata can have a finaliser, which would run a script's code in the middle of a collection.
#[unsafe(export_name = "luaS_newudata")]
extern "C" fn refuse_userdata(_: *mut State, _: usize, _: *mut c_void) -> *mut c_void {
    unreachable!("nothing that a script can call makes userdata")
}
