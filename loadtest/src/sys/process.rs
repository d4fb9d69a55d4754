//! Processes and threads: where they run, what they use, and when they end.

use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use rustix::io::Errno;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use socket2::{Protocol, Socket};

const THIS_THREAD: Pid = Pid::from_raw(0);

/// The processors on which this thread may run.
pub fn allowed_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(THIS_THREAD)?;
    Ok((0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect())
}

/// Keeps this thread, and those that it starts, on `cpus`.
pub fn pin(cpus: &[usize]) -> Result<()> {
    Ok(sched_setaffinity(THIS_THREAD, &cpu_set(cpus)?)?)
}

/// Makes `command` run on `cpus`, and die with the thread that starts it however that one ends.
pub fn confine(command: &mut Command, cpus: &[usize]) -> Result<()> {
    let set = cpu_set(cpus)?;
    let in_child = move || {
        sched_setaffinity(THIS_THREAD, &set)?;
        Ok(set_pdeathsig(Signal::SIGKILL)?)
    };
    // SAFETY: between fork and exec the closure makes two system calls on data that it owns.
    // It takes no lock and allocates nothing, also when one of them fails.
    unsafe { command.pre_exec(in_child) };
    Ok(())
}

/// At SIGINT, SIGTERM or SIGHUP, calls `action` with the exit status that the signal usually gives.
/// A second signal exits. Call it while there is no other thread.
pub fn on_interrupt(action: impl FnOnce(i32) + Send + 'static) -> Result<()> {
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    signals.thread_block()?;
    thread::spawn(move || {
        let next_status = || 128 + signals.wait().expect("the signals are valid") as i32;
        action(next_status());
        // `timeout` and some wrappers send one interruption twice: to the process and to its group.
        thread::sleep(Duration::from_secs(1));
        process::exit(next_status());
    });
    Ok(())
}

/// Gives a child's TCP sockets the congestion control that ostia uses on loopback. The connections that it accepts
/// inherit that from its listeners.
pub fn use_reno(pid: u32) -> Result<()> {
    let child = rustix::process::Pid::from_raw(pid as i32).context("no such process")?;
    let child = pidfd_open(child, PidfdFlags::empty())?;
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
        let socket = match pidfd_getfd(&child, entry?.file_name().to_string_lossy().parse()?, PidfdGetfdFlags::empty())
        {
            Err(Errno::BADF) => continue,
            descriptor => Socket::from(descriptor?),
        };
        if socket.protocol().is_ok_and(|protocol| protocol == Some(Protocol::TCP)) {
            socket.set_tcp_congestion(b"reno")?;
        }
    }
    Ok(())
}

fn cpu_set(cpus: &[usize]) -> Result<CpuSet> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|&cpu| set.set(cpu))?;
    Ok(set)
}

/// Allows as many open files as the system will, here and in children.
pub fn raise_file_limit() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

pub fn thread_cpu_time() -> Result<Duration> {
    Ok(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into())
}

/// User and system time of all the threads of a process.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    Ok(clock_getcpuclockid(Pid::from_raw(pid as i32))?.now()?.into())
}

/// A memory figure of a process, such as `VmRSS` or its peak `VmHWM`.
pub fn memory_bytes(pid: u32, field: &str) -> Result<f64> {
    bytes_field(&format!("/proc/{pid}/status"), field)
}

/// What the machine can give without swapping.
pub fn available_memory_bytes() -> Result<f64> {
    bytes_field("/proc/meminfo", "MemAvailable")
}

fn bytes_field(path: &str, field: &str) -> Result<f64> {
    let kibibytes = proc_field(path, field)?;
    Ok(kibibytes.trim_end_matches(" kB").parse::<f64>()? * 1024.0)
}

/// The value of the first `field: value` line in a file.
pub fn proc_field(path: &str, field: &str) -> Result<String> {
    let text = fs::read_to_string(path)?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let (_, value) = fields.find(|(name, _)| name.trim() == field).with_context(|| format!("{path} has no {field}"))?;
    Ok(value.trim().to_owned())
}
