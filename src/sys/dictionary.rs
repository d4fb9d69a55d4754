//! Trains a zstd dictionary in one pass. The crate's safe call tries several settings, and takes 6 MB to do so.

use zstd::zstd_safe::zstd_sys::{
    ZDICT_fastCover_params_t, ZDICT_isError, ZDICT_params_t, ZDICT_trainFromBuffer_fastCover,
};

/// The length of the pieces that a dictionary is made of, and of the substrings by which they are scored.
const PIECE_BYTES: u32 = 500;
const SUBSTRING_BYTES: u32 = 8;

/// The trainer counts substrings in a table with 2 to this power places.
fn table_bits(dictionary_bytes: usize) -> u32 {
    dictionary_bytes.ilog2().min(17)
}

/// About what [`train`] allocates.
pub fn working_bytes(dictionary_bytes: usize) -> usize {
    (6 << table_bits(dictionary_bytes)) + 3 * dictionary_bytes
}

/// A dictionary of up to `bytes`, for compressing at `level`. `samples` are end to end, and have the lengths `lens`.
/// Gives `None` if they are too few.
pub fn train(samples: &[u8], lens: &[usize], bytes: usize, level: i32) -> Option<Vec<u8>> {
    assert_eq!(lens.iter().try_fold(0_usize, |sum, &len| sum.checked_add(len)), Some(samples.len()));
    let (count, mut dictionary) = (u32::try_from(lens.len()).ok()?, vec![0; bytes]);
    let parameters = ZDICT_fastCover_params_t {
        k: PIECE_BYTES,
        d: SUBSTRING_BYTES,
        f: table_bits(bytes),
        steps: 0,
        nbThreads: 0,
        splitPoint: 1.0,
        accel: 1,
        shrinkDict: 0,
        shrinkDictMaxRegression: 0,
        zParams: ZDICT_params_t { compressionLevel: level, notificationLevel: 0, dictID: 0 },
    };
    let (to, from) = (dictionary.as_mut_ptr().cast(), samples.as_ptr().cast());
    // SAFETY: it writes at most `bytes` to `to`, which has that many. It reads `count` lengths, which `lens` has, and
    // as many bytes as they add up to, which `samples` has. It checks the parameters, and keeps no pointer.
    let len = unsafe { ZDICT_trainFromBuffer_fastCover(to, bytes, from, lens.as_ptr(), count, parameters) };
    // SAFETY: it only compares a number.
    let has_failed = unsafe { ZDICT_isError(len) } != 0;
    (!has_failed).then(|| {
        dictionary.truncate(len);
        dictionary
    })
}
