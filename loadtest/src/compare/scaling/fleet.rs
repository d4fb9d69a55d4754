//! The server processes behind one figure: starting and filling them, and giving them a checked turn.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use socket2::Socket;

use super::prebuilt::Prebuilt;
use super::stream::{Senders, Streamed};
use crate::compare::figures::Reading;
use crate::compare::servers::{Program, Server};
use crate::net::{self, closed, quote};
use crate::protocol::{Protocol, request};
use crate::sys::process::{cpu_time, join};

const FILL_STEP: Duration = Duration::from_millis(100);
/// No server holds an item of a 20 B key and a 32 B value in less.
const LEAST_ITEM_BYTES: u64 = 40;
/// What a server that checks its memory only now and then may take beyond its limit.
const OVERSHOOT_KEYS: u64 = 30_000_000;
const PLACEMENT_ATTEMPTS: usize = 10;
/// Time for a server to see that connections have closed, so that it deals the next ones evenly.
const CLOSING_TIME: Duration = Duration::from_millis(2);
/// A loop that answered more than this had load, and not only the requests for `stats`.
const IDLE_LOOP_COMMANDS: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub program: Program,
    pub processes: usize,
    /// Loops or threads in each process.
    pub loops: usize,
}

pub struct Fleet {
    pub layout: Layout,
    pub servers: Vec<Server>,
}

/// A connection on which a server is asked for its own figures.
struct Control {
    input: BufReader<Socket>,
    protocol: Protocol,
}

impl Fleet {
    /// Lets the servers run during `work`, and freezes them after.
    pub fn awake<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.servers.iter().try_for_each(Server::thaw)?;
        let result = work(self);
        thread::sleep(CLOSING_TIME);
        self.servers.iter().try_for_each(Server::freeze)?;
        result
    }

    /// Streams new keys until most of them only take the place of others, in every process.
    pub fn fill(&self, senders: &Senders, prebuilt: &Prebuilt, memory_mib: u32) -> Result<()> {
        let connections = self.layout.loops;
        let mut filling = Vec::new();
        for server in &self.servers {
            let sockets = connect(server, prebuilt.protocol, connections, senders.timeout)?;
            filling.push((sockets, Control::open(server, self.layout.program, senders.timeout)?));
        }
        let most_keys = (u64::from(memory_mib) << 20) / LEAST_ITEM_BYTES + OVERSHOOT_KEYS;
        let fill = |(sockets, mut control): (Vec<_>, Control)| {
            let (mut written, mut held) = (0, 0);
            while written < most_keys {
                written += senders.stream(prebuilt, &sockets, FILL_STEP)?.keys;
                let held_before = std::mem::replace(&mut held, control.items()?);
                // The first evictions may come from one part of the memory while another has room.
                if held < written - written / 20 && held < held_before + held_before / 200 {
                    return Ok(());
                }
            }
            bail!("it was not full after {written} keys")
        };
        thread::scope(|scope| {
            let threads: Vec<_> = filling.into_iter().map(|server| scope.spawn(|| fill(server))).collect();
            threads.into_iter().try_for_each(join)
        })
    }

    /// One timed turn, with `connections` to each process.
    pub fn turn(
        &self,
        senders: &Senders,
        prebuilt: &Prebuilt,
        connections: usize,
        duration: Duration,
    ) -> Result<Reading> {
        for _ in 0..PLACEMENT_ATTEMPTS {
            if let Some(reading) = self.turn_if_spread(senders, prebuilt, connections, duration)? {
                return Ok(reading);
            }
            thread::sleep(CLOSING_TIME);
        }
        bail!("it leaves a loop without a connection while another has two")
    }

    /// Gives nothing if connections shared a loop while another had none. Only ostia tells; its peers deal in rotation.
    fn turn_if_spread(
        &self,
        senders: &Senders,
        prebuilt: &Prebuilt,
        connections: usize,
        duration: Duration,
    ) -> Result<Option<Reading>> {
        let (mut sockets, mut controls) = (Vec::new(), Vec::new());
        for server in &self.servers {
            sockets.extend(connect(server, prebuilt.protocol, connections, senders.timeout)?);
            controls.push(Control::open(server, self.layout.program, senders.timeout)?);
        }
        let tells_loops = self.layout.program.is_ostia() && self.layout.loops > 1;
        let commands = |control: &mut Control| {
            if tells_loops { control.commands_by_loop(self.layout.loops) } else { Ok(Vec::new()) }
        };
        let successes = |controls: &mut [Control]| match prebuilt.counted_by {
            Some(name) => controls.iter_mut().map(|control| figure(&control.stats("stats")?, name)).sum(),
            None => Ok(0),
        };
        let cpu = || self.servers.iter().map(|server| cpu_time(server.pid())).sum::<Result<Duration>>();

        let (commands_before, successes_before, cpu_before) =
            (commands(&mut controls[0])?, successes(&mut controls)?, cpu()?);
        let Streamed { keys, elapsed, sender_cpu } = senders.stream(prebuilt, &sockets, duration)?;
        let server_cpu = cpu()? - cpu_before;

        if let Some(name) = prebuilt.counted_by {
            let done = successes(&mut controls)?.saturating_sub(successes_before);
            ensure!(done == keys, "its {name} grew by {done} for {keys} requests");
        }
        let commands = commands(&mut controls[0])?.into_iter().zip(commands_before);
        let busy_loops = commands.filter(|&(after, before)| after > before + IDLE_LOOP_COMMANDS).count();
        let is_spread = !tells_loops || busy_loops == connections.min(self.layout.loops);
        let per_key = |time: Duration| Some(time.as_nanos() as f64 / keys as f64);
        let value = keys as f64 / elapsed.as_secs_f64();
        Ok(is_spread.then(|| Reading {
            value,
            server_ns: per_key(server_cpu),
            generator_ns: per_key(sender_cpu),
            hit_percent: None,
        }))
    }
}

fn connect(server: &Server, protocol: Protocol, count: usize, timeout: Duration) -> Result<Vec<Socket>> {
    let connections = net::connect(&server.endpoint, protocol, None, count, timeout)?;
    Ok(connections.into_iter().map(|connection| connection.socket).collect())
}

fn figure(stats: &HashMap<String, u64>, name: &str) -> Result<u64> {
    stats.get(name).copied().with_context(|| format!("its stats have no {name}"))
}

impl Control {
    fn open(server: &Server, program: Program, timeout: Duration) -> Result<Self> {
        let protocol = if program.protocols().contains(&Protocol::Text) { Protocol::Text } else { Protocol::Resp };
        let socket = connect(server, protocol, 1, timeout)?.remove(0);
        socket.set_nonblocking(false)?;
        Ok(Self { input: BufReader::new(socket), protocol })
    }

    fn send(&mut self, command: &str) -> Result<()> {
        Ok(self.input.get_mut().write_all(&request::frame(self.protocol, command.as_bytes(), 0)?)?)
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.input.read_line(&mut line).context("cannot read its figures")? > 0, closed());
        Ok(line)
    }

    /// The whole numbers in the reply to a `stats` command.
    fn stats(&mut self, command: &str) -> Result<HashMap<String, u64>> {
        self.send(command)?;
        let mut figures = HashMap::new();
        loop {
            let line = self.line()?;
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["END"] => return Ok(figures),
                ["STAT", name, value] => figures.extend(value.parse().map(|value| (name.to_owned(), value))),
                ["STAT", ..] => {}
                _ => bail!("it answered `{command}` with {}", quote(line.as_bytes())),
            }
        }
    }

    fn commands_by_loop(&mut self, loops: usize) -> Result<Vec<u64>> {
        let stats = self.stats("stats loops")?;
        (0..loops).map(|number| figure(&stats, &format!("{number}:commands"))).collect()
    }

    fn items(&mut self) -> Result<u64> {
        if self.protocol == Protocol::Text {
            return figure(&self.stats("stats")?, "curr_items");
        }
        self.send("DBSIZE")?;
        let line = self.line()?;
        let count = line.strip_prefix(':').and_then(|count| count.trim_end().parse().ok());
        count.with_context(|| format!("it answered DBSIZE with {}", quote(line.as_bytes())))
    }
}
