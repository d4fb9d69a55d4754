//! A script that stays in the middle of its run for as long as a test likes, and uses no processor time there.
//!
//! It logs more than a pipe holds, so it waits until the test reads the log. The server must run with `-v`.

use super::Client;
use super::program::Program;
use super::redis::eval_command;

const HOLD: &str = "redis.log(redis.LOG_WARNING, 'holding') \
                    for _ = 1, 1100 do redis.log(redis.LOG_WARNING, ('.'):rep(1000)) end \
                    redis.log(redis.LOG_WARNING, 'released')";

#[derive(Default)]
pub struct HeldScript<'a> {
    pub keys: &'a [&'a str],
    /// The Lua that runs before the wait, and after it.
    pub before: &'a str,
    pub after: &'a str,
    /// Requests that follow the script in the same write.
    pub pipelined: &'a str,
}

impl Program {
    /// Returns once the script has run its first part.
    #[track_caller]
    pub fn hold(&mut self, client: &mut Client, script: HeldScript) {
        let request = eval_command(&format!("{} {HOLD} {}", script.before, script.after), script.keys);
        client.send([&request, script.pipelined.as_bytes()].concat());
        self.await_log("holding");
    }

    /// Lets the held script go on.
    #[track_caller]
    pub fn release(&mut self) {
        self.await_log("released");
    }
}
