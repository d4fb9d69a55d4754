//! Any bytes as a password file, which admits nobody whose name and password it does not hold.
#![no_main]

use ostia::auth::Passwords;

libfuzzer_sys::fuzz_target!(|input: (&[u8], &[u8], &[u8])| {
    let (user, password, file) = input;
    if Passwords::parse(file).is_ok_and(|passwords| passwords.check(user, password)) {
        let line = [user, b":", password].concat();
        assert!(file.windows(line.len()).any(|window| window == line));
    }
});
