//! Finds, starts and stops the servers under comparison. They listen on loopback and save nothing.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Once;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, ValueEnum};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde::Serialize;
use tempfile::TempDir;

use crate::net::quote;
use crate::options::Endpoint;
use crate::protocol::Protocol;
use crate::sys::process;
use crate::workload::catalog;

const LOOPBACK: &str = "127.0.0.1";
const START_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: &str = "6000";
const POGOCACHE_COMMANDS: &[&str] =
    &["set", "get", "mget", "touch", "add", "replace", "delete", "fill-number", "incr", "fill-blob", "append"];

/// A sandbox may forbid reaching the peers' sockets.
static WARN_OF_CONGESTION: Once = Once::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Program {
    #[value(skip)]
    Ostia,
    /// Another build of ostia.
    #[value(skip)]
    Baseline,
    /// This program's own server, which stores nothing.
    #[value(skip)]
    NoStore,
    Memcached,
    Valkey,
    Redis,
    Pogocache,
}

impl Program {
    pub const PEERS: [Self; 4] = [Self::Memcached, Self::Valkey, Self::Redis, Self::Pogocache];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ostia => "ostia",
            Self::Memcached => "memcached",
            Self::Valkey => "valkey",
            Self::Redis => "redis",
            Self::Pogocache => "pogocache",
            Self::Baseline => "baseline",
            Self::NoStore => "no-store",
        }
    }

    pub fn is_ostia(self) -> bool {
        matches!(self, Self::Ostia | Self::Baseline)
    }

    /// The protocols that it can be driven over, with the usual one first.
    pub fn protocols(self) -> &'static [Protocol] {
        match self {
            Self::Ostia | Self::Baseline => Protocol::value_variants(),
            Self::NoStore => &[Protocol::Text, Protocol::Resp],
            Self::Memcached => &[Protocol::Text],
            Self::Valkey | Self::Redis => &[Protocol::Resp],
            Self::Pogocache => &[Protocol::Resp, Protocol::Text],
        }
    }

    pub fn has_command(self, command: &catalog::Command, protocol: Protocol) -> bool {
        let is_known = match self {
            Self::Memcached => !command.is_roma(),
            Self::NoStore => ["get", "mget", "set"].contains(&command.name),
            Self::Pogocache => POGOCACHE_COMMANDS.contains(&command.name),
            _ => true,
        };
        is_known && self.protocols().contains(&protocol) && command.form(protocol).is_some()
    }

    /// ostia is beside this program; the peers are on `PATH`.
    fn usual_paths(self) -> Result<Vec<PathBuf>> {
        let file = match self {
            Self::Ostia | Self::Baseline => return Ok(vec![env::current_exe()?.with_file_name("ostia")]),
            Self::NoStore => return Ok(vec![env::current_exe()?]),
            Self::Memcached | Self::Pogocache => self.name().into(),
            Self::Valkey | Self::Redis => format!("{}-server", self.name()),
        };
        let folders = env::var_os("PATH").unwrap_or_default();
        let paths = env::split_paths(&folders).map(|folder| folder.join(&file));
        Ok(paths.filter(|path| path.exists()).collect())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setup {
    pub memory_mib: u32,
    /// Valkey's and Redis's policy at the limit. Without one they and Pogocache get no limit, which is fastest.
    pub evicts: Option<&'static str>,
    /// memcached's `-I`, where the default is too low.
    pub item_mib: Option<u32>,
    pub loops: usize,
    /// Keeps the loops off the generator's processor, even if they must then share one.
    pub apart: bool,
    pub link: Link,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Tcp,
    Tls,
    Unix,
}

#[derive(Clone, Serialize)]
pub struct Installed {
    pub program: Program,
    pub version: String,
    #[serde(skip)]
    path: PathBuf,
    pub extra_arguments: Vec<String>,
}

impl Installed {
    pub fn find(program: Program, path: Option<&Path>, extra_arguments: &str) -> Result<Self> {
        let paths = path.map_or_else(|| program.usual_paths(), |path| Ok(vec![path.to_owned()]))?;
        let mut found = Err(anyhow!("{} is not on PATH", program.name()));
        for path in paths {
            found = found.or_else(|_| Self::identify(program, path, extra_arguments));
        }
        found
    }

    /// The no-store server, with the size of the value that answers every get.
    pub fn no_store(value_len: u32) -> Result<Self> {
        let (program, version) = (Program::NoStore, env!("CARGO_PKG_VERSION").into());
        let extra_arguments = vec!["--data-size".into(), value_len.to_string()];
        Ok(Self { program, version, path: program.usual_paths()?.remove(0), extra_arguments })
    }

    fn identify(program: Program, path: PathBuf, extra_arguments: &str) -> Result<Self> {
        let flag = if program.is_ostia() || program == Program::Memcached { "-V" } else { "--version" };
        let output = Command::new(&path).arg(flag).output().with_context(|| format!("cannot run {path:?}"))?;
        let banner = String::from_utf8_lossy(&output.stdout);
        let name = if program.is_ostia() { Program::Ostia.name() } else { program.name() };
        // Valkey installs itself under Redis's name too.
        ensure!(banner.to_lowercase().starts_with(name), "{path:?} is not {name}");
        let mut words = banner.split_whitespace().map(|word| word.trim_start_matches("v="));
        let version = words.find(|word| word.starts_with(|letter: char| letter.is_ascii_digit()));
        let version = version.with_context(|| format!("{path:?} does not tell its version"))?;
        let extra_arguments = extra_arguments.split_whitespace().map(String::from).collect();
        Ok(Self { program, version: version.escape_debug().to_string(), path, extra_arguments })
    }
}

/// The flags that say which servers take part.
#[derive(Args)]
pub struct Programs {
    /// The peers to use; with no value, none [default: all that are installed]
    #[arg(long, value_enum, value_delimiter = ',', num_args = 0..=1)]
    peers: Option<Vec<Program>>,
    /// [default: beside this program]
    #[arg(long, value_name = "PATH")]
    ostia: Option<PathBuf>,
    /// Another build of ostia, which gets the same turns and gives the new/old ratios
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
    /// More flags for ostia and the baseline
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    ostia_flags: Option<String>,
    /// More flags for the baseline alone
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, requires = "baseline")]
    baseline_flags: Option<String>,
    /// [default: memcached on PATH]
    #[arg(long, value_name = "PATH")]
    memcached: Option<PathBuf>,
    /// [default: valkey-server on PATH]
    #[arg(long, value_name = "PATH")]
    valkey: Option<PathBuf>,
    /// [default: redis-server on PATH]
    #[arg(long, value_name = "PATH")]
    redis: Option<PathBuf>,
    /// [default: pogocache on PATH]
    #[arg(long, value_name = "PATH")]
    pogocache: Option<PathBuf>,
}

impl Programs {
    /// Finds ostia, the baseline and the peers. One that the user named must be there; another may be missing.
    pub fn find(&self, notes: &mut Vec<String>) -> Result<Vec<Installed>> {
        let flags = self.ostia_flags.as_deref().unwrap_or_default();
        let mut installed = vec![Installed::find(Program::Ostia, self.ostia.as_deref(), flags)?];
        if let Some(path) = &self.baseline {
            let flags = format!("{flags} {}", self.baseline_flags.as_deref().unwrap_or_default());
            installed.push(Installed::find(Program::Baseline, Some(path), &flags)?);
        }
        let paths = [&self.memcached, &self.valkey, &self.redis, &self.pogocache];
        for (peer, path) in Program::PEERS.into_iter().zip(paths) {
            if self.peers.as_ref().is_some_and(|peers| !peers.contains(&peer)) {
                continue;
            }
            match Installed::find(peer, path.as_deref(), "") {
                Ok(found) => installed.push(found),
                Err(error) if path.is_some() || self.peers.is_some() => return Err(error),
                Err(error) => notes.push(format!("{} is left out: {error:#}", peer.name())),
            }
        }
        Ok(installed)
    }
}

/// A running server, which is killed when this is dropped.
pub struct Server {
    child: Child,
    pub endpoint: Endpoint,
    /// Holds its socket, certificate and log.
    folder: TempDir,
}

impl Server {
    /// Starts a server on `cpus`. `crowded` says that the generator runs on one of them too.
    pub fn start(installed: &Installed, setup: Setup, cpus: &[usize], crowded: bool, scratch: &Path) -> Result<Self> {
        let folder = TempDir::new_in(scratch)?;
        let endpoint = prepare_endpoint(folder.path(), setup.link)?;
        let log = File::create(folder.path().join("log"))?;
        let mut command = Command::new(&installed.path);
        match installed.program {
            Program::Ostia | Program::Baseline | Program::Memcached => {
                add_memcached_flags(&mut command, setup, &endpoint, folder.path());
            }
            Program::NoStore => _ = command.args(["no-store", "--port", &endpoint.port.to_string()]),
            Program::Pogocache => add_pogocache_flags(&mut command, setup, &endpoint, folder.path()),
            Program::Valkey | Program::Redis => {
                add_redis_flags(&mut command, setup, &endpoint, folder.path());
                // Their I/O threads spin, which only harms them without a processor each.
                command.args(["--io-threads", &if crowded { 1 } else { setup.loops }.to_string()]);
            }
        }
        if installed.program == Program::Memcached && geteuid().is_root() {
            command.args(["-u", "root"]);
        }
        command.args(&installed.extra_arguments).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        process::confine(&mut command, cpus)?;
        let mut server = Self { child: command.spawn()?, endpoint, folder };
        server.await_listening()?;
        if Program::PEERS.contains(&installed.program)
            && let Err(error) = process::use_reno(server.pid())
        {
            let name = installed.program.name();
            WARN_OF_CONGESTION.call_once(|| eprintln!("{name} keeps the system's congestion control: {error}"));
        }
        Ok(server)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Lets the server run during `work` and freezes it after, so that its background work never
    /// takes the processor from another's round.
    pub fn awake<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.thaw()?;
        let result = work(self);
        self.freeze()?;
        result
    }

    pub fn thaw(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), Signal::CONT)?)
    }

    pub fn freeze(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), Signal::STOP)?)
    }

    fn await_listening(&mut self) -> Result<()> {
        let start = Instant::now();
        loop {
            thread::sleep(Duration::from_millis(10));
            if self.child.try_wait()?.is_some() {
                let log = fs::read(self.folder.path().join("log"))?;
                let last = log.trim_ascii().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
                bail!("it did not start: {}", quote(last));
            }
            let listening = match &self.endpoint.unix_socket {
                Some(path) => UnixStream::connect(path).is_ok(),
                None => TcpStream::connect((LOOPBACK, self.endpoint.port)).is_ok(),
            };
            if listening {
                return Ok(());
            }
            ensure!(start.elapsed() < START_TIMEOUT, "it did not listen within {START_TIMEOUT:?}");
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Either fails only if the server has already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Picks a free port or a socket's path, and for TLS writes a new certificate and key.
fn prepare_endpoint(folder: &Path, link: Link) -> Result<Endpoint> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let mut endpoint = Endpoint { server: LOOPBACK.into(), port, ..Endpoint::default() };
    match link {
        Link::Tcp => {}
        Link::Unix => endpoint.unix_socket = Some(folder.join("socket")),
        Link::Tls => {
            let identity = rcgen::generate_simple_self_signed([LOOPBACK.to_owned()])?;
            fs::write(folder.join("cert.pem"), identity.cert.pem())?;
            fs::write(folder.join("key.pem"), identity.signing_key.serialize_pem())?;
            endpoint.tls = true;
            endpoint.cacert = Some(folder.join("cert.pem"));
        }
    }
    Ok(endpoint)
}

fn add_memcached_flags(command: &mut Command, setup: Setup, endpoint: &Endpoint, folder: &Path) {
    command.args(["-t", &setup.loops.to_string(), "-m", &setup.memory_mib.to_string(), "-c", MAX_CONNECTIONS]);
    match &endpoint.unix_socket {
        Some(path) => command.arg("-s").arg(path),
        None => command.args(["-l", LOOPBACK, "-p", &endpoint.port.to_string()]),
    };
    if let Some(mebibytes) = setup.item_mib {
        command.args(["-I", &format!("{mebibytes}m")]);
    }
    if endpoint.tls {
        let folder = folder.display();
        command.args(["-Z", "-o", &format!("ssl_chain_cert={folder}/cert.pem,ssl_key={folder}/key.pem")]);
    }
}

fn add_pogocache_flags(command: &mut Command, setup: Setup, endpoint: &Endpoint, folder: &Path) {
    let limit = setup.evicts.map_or("unlimited".into(), |_| format!("{}mb", setup.memory_mib));
    command.args(["-h", LOOPBACK, "--threads", &setup.loops.to_string()]);
    command.args(["--maxmemory", &limit, "--maxconns", MAX_CONNECTIONS]);
    let port = endpoint.port.to_string();
    if let Some(path) = &endpoint.unix_socket {
        command.args(["-p", "0", "-s"]).arg(path);
    } else if endpoint.tls {
        command.args(["-p", "0", "--tlsport", &port]);
        command.arg("--tlscert").arg(folder.join("cert.pem"));
        // It does not start without an authority, though clients need no certificate.
        command.arg("--tlscacert").arg(folder.join("cert.pem"));
        command.arg("--tlskey").arg(folder.join("key.pem"));
    } else {
        command.args(["-p", &port]);
    }
}

fn add_redis_flags(command: &mut Command, setup: Setup, endpoint: &Endpoint, folder: &Path) {
    command.args(["--bind", LOOPBACK, "--save", "", "--appendonly", "no", "--dir"]).arg(folder);
    let port = endpoint.port.to_string();
    if let Some(path) = &endpoint.unix_socket {
        command.args(["--port", "0", "--unixsocket"]).arg(path);
    } else if endpoint.tls {
        command.args(["--port", "0", "--tls-port", &port, "--tls-auth-clients", "no"]);
        command.arg("--tls-cert-file").arg(folder.join("cert.pem"));
        command.arg("--tls-key-file").arg(folder.join("key.pem"));
    } else {
        command.args(["--port", &port]);
    }
    if let Some(policy) = setup.evicts {
        command.args(["--maxmemory", &format!("{}mb", setup.memory_mib), "--maxmemory-policy", policy]);
    }
}
