//! `ostia top`: a live view of a running server.
//!
//! A thread of its own talks to the server, so the keyboard works while the server does not.

mod client;
mod sample;
mod view;

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use client::Client;
pub use client::{Address, Target};
use sample::{History, Sample, Stats};

const KEYBOARD_POLL: Duration = Duration::from_millis(50);

pub fn run(target: Target, interval: Duration) -> Result<(), String> {
    // A wrong address or password is told in a plain line, before the screen is taken over.
    let mut client = None;
    let first = fetch(&mut client, &target).map_err(|error| format!("cannot watch {}: {error}", target.label))?;
    if !io::stdout().is_terminal() {
        return Err("top needs a terminal; scripts can use `stats` or --metrics".to_owned());
    }
    let mut history = History::default();
    history.add(first);

    let label = target.label.clone();
    let (sender, samples) = mpsc::channel();
    thread::spawn(move || {
        thread::sleep(interval);
        while sender.send(fetch(&mut client, &target)).is_ok() {
            thread::sleep(interval);
        }
    });

    let shown = ratatui::try_init().and_then(|screen| show(screen, &label, history, &samples));
    ratatui::restore();
    shown.map_err(|error| format!("cannot use the terminal: {error}"))
}

/// Connects if need be. After a failure, the next call starts on a new connection.
fn fetch(kept: &mut Option<Client>, target: &Target) -> io::Result<Sample> {
    let mut client = kept.take().map_or_else(|| Client::connect(target), Ok)?;
    let sample = Sample {
        general: client.stats("stats")?,
        taken: Instant::now(),
        loops: client.stats("stats loops")?,
        hot_keys: match client.stats("stats hotkeys") {
            // Under -X the server keeps its keys to itself; the rest is still worth showing.
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Stats::default(),
            other => other?,
        },
    };
    *kept = Some(client);
    Ok(sample)
}

fn show(
    mut screen: DefaultTerminal,
    label: &str,
    mut history: History,
    samples: &Receiver<io::Result<Sample>>,
) -> io::Result<()> {
    loop {
        screen.draw(|frame| view::draw(frame, label, &history))?;
        loop {
            if event::poll(KEYBOARD_POLL)? {
                if asks_to_quit(&event::read()?) {
                    return Ok(());
                }
                break;
            }
            match samples.try_recv() {
                Ok(Ok(sample)) => history.add(sample),
                Ok(Err(error)) => history.trouble = Some(error.to_string()),
                Err(_) => continue,
            }
            break;
        }
    }
}

fn asks_to_quit(event: &Event) -> bool {
    event.as_key_press_event().is_some_and(|key| match key.code {
        KeyCode::Char('c') => key.modifiers.contains(KeyModifiers::CONTROL),
        code => matches!(code, KeyCode::Char('q') | KeyCode::Esc),
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_connection_is_kept_only_while_its_replies_are_in_step() {
        let cases = [
            ("END\r\n", true),
            ("CLIENT_ERROR listing keys is not allowed\r\n", true),
            ("STAT requests:1:key a\r\nsomething else\r\nEND\r\n", false),
        ];
        for (hot_keys, is_kept) in cases {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let address = Address::Tcp(vec![listener.local_addr().unwrap()]);
            let target = Target { label: String::new(), address, tls: None, login: None };
            let mut client = Some(Client::connect(&target).unwrap());
            let (mut server, _) = listener.accept().unwrap();
            write!(server, "END\r\nEND\r\n{hot_keys}").unwrap();
            assert_eq!((fetch(&mut client, &target).is_ok(), client.is_some()), (is_kept, is_kept), "{hot_keys:?}");
        }
    }
}
