//! Reads the tables of cases. `cases/README.md` gives their format.

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

use super::template::Template;
use crate::protocol::Protocol;

const TABLES: [&str; 6] = [
    include_str!("cases/keys.txt"),
    include_str!("cases/collections.txt"),
    include_str!("cases/lua.txt"),
    include_str!("cases/server.txt"),
    include_str!("cases/roma.txt"),
    include_str!("cases/memcached.txt"),
];

/// What a server holds while a case runs.
#[derive(Clone)]
pub struct Data {
    pub name: &'static str,
    /// The protocol of `fill`, and of a case's undo.
    pub protocol: Protocol,
    pub keys: usize,
    /// The bytes in a string, or the elements in a collection.
    pub size: usize,
    /// The most steps between two undos.
    pub max_steps: usize,
    /// Sent once for each key.
    pub fill: Template,
}

/// What puts the data back after a pass. It is not timed.
#[derive(Clone)]
pub enum Undo {
    Nothing,
    EachStep(Template),
    Refill,
}

/// What one server is asked.
#[derive(Clone)]
pub struct Job {
    pub protocol: Protocol,
    pub data: Data,
    /// The requests of one step.
    pub requests: Template,
    /// How each reply of a step begins.
    pub replies: Vec<&'static str>,
    pub undo: Undo,
}

pub struct Case {
    pub name: &'static str,
    pub family: &'static str,
    pub job: Job,
    /// What the peers are asked in its place, because they lack the command.
    pub peers_job: Option<Job>,
}

impl Case {
    pub fn needs_cluster(&self) -> bool {
        self.family == "cluster"
    }

    fn matches(&self, filter: &str) -> bool {
        let is_like = |pattern: &str, name: &str| {
            pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
        };
        let (command, _variant) = self.name.split_once(':').unwrap_or((self.name, ""));
        let (pattern, data) = filter.split_once('/').unwrap_or((filter, "*"));
        let names = [self.name, command, self.family, self.job.protocol.name()];
        names.iter().any(|name| is_like(pattern, name)) && is_like(data, self.job.data.name)
    }
}

/// A command that has no case.
pub struct Untimed {
    pub protocol: Protocol,
    pub command: &'static str,
    pub reason: &'static str,
}

#[derive(Default)]
pub struct Catalog {
    pub cases: Vec<Case>,
    pub untimed: Vec<Untimed>,
    data: Vec<Data>,
    /// The protocol and family of the lines that are being read.
    section: Option<(Protocol, &'static str)>,
    /// How many cases the last line made.
    last_line_cases: usize,
}

impl Catalog {
    pub fn built_in() -> Result<Self> {
        let mut catalog = Self::default();
        for line in TABLES.into_iter().flat_map(str::lines).filter(|line| !line.is_empty() && !line.starts_with('#')) {
            catalog.read(line).with_context(|| format!("in the case `{line}`"))?;
        }
        Ok(catalog)
    }

    /// The cases that match any of the filters, or all if there are none.
    pub fn select(&self, filters: &[String]) -> Result<Vec<&Case>> {
        for filter in filters {
            ensure!(self.cases.iter().any(|case| case.matches(filter)), "no case matches `{filter}`; see --list");
        }
        let is_chosen = |case: &&Case| filters.is_empty() || filters.iter().any(|filter| case.matches(filter));
        Ok(self.cases.iter().filter(is_chosen).collect())
    }

    fn read(&mut self, line: &'static str) -> Result<()> {
        if let Some(heading) = line.strip_prefix('[').and_then(|line| line.strip_suffix(']')) {
            let (protocol, family) = heading.split_once(' ').context("a heading has a protocol and a family")?;
            self.section = Some((Protocol::from_str(protocol, false).map_err(anyhow::Error::msg)?, family));
            return Ok(());
        }
        let (protocol, family) = self.section.context("no heading comes before it")?;
        match line.split(" | ").map(str::trim).collect::<Vec<_>>()[..] {
            ["=", name, keys, size, max_steps, fill] => {
                let (keys, size, max_steps) = (keys.parse()?, size.parse()?, max_steps.parse()?);
                self.data.push(Data { name, protocol, keys, size, max_steps, fill: Template::parse(fill)? });
            }
            ["!", command, reason] => self.untimed.push(Untimed { protocol, command, reason }),
            ["~", ref columns @ ..] => {
                let jobs = self.jobs(Protocol::Resp, columns)?;
                ensure!(jobs.len() == self.last_line_cases, "the line above names another number of data sets");
                let first = self.cases.len() - jobs.len();
                self.cases[first..].iter_mut().zip(jobs).for_each(|(case, job)| case.peers_job = Some(job));
            }
            [name, ref columns @ ..] => {
                let jobs = self.jobs(protocol, columns)?;
                self.last_line_cases = jobs.len();
                self.cases.extend(jobs.into_iter().map(|job| Case { name, family, job, peers_job: None }));
            }
            [] => unreachable!("a split gives at least one part"),
        }
        Ok(())
    }

    /// One job for each data set that the columns name.
    fn jobs(&self, protocol: Protocol, columns: &[&'static str]) -> Result<Vec<Job>> {
        let (data_names, requests, replies, undo) = match *columns {
            [data, requests, replies] => (data, requests, replies, Undo::Nothing),
            [data, requests, replies, "refill"] => (data, requests, replies, Undo::Refill),
            [data, requests, replies, undo] => (data, requests, replies, Undo::EachStep(Template::parse(undo)?)),
            _ => bail!("a case has four or five columns"),
        };
        let (requests, replies) = (Template::parse(requests)?, replies.split_whitespace().collect::<Vec<_>>());
        let job = |name| {
            let data =
                self.data.iter().rfind(|data| data.name == name).with_context(|| format!("no data is {name}"))?;
            Ok(Job {
                protocol,
                data: data.clone(),
                requests: requests.clone(),
                replies: replies.clone(),
                undo: undo.clone(),
            })
        };
        data_names.split_whitespace().map(job).collect()
    }
}
