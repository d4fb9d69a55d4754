//! `ostia top`: a live view of a running server.
//!
//! A thread of its own talks to the server, so the keyboard works while the server does not.

mod reading;
mod view;

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, KeyCode, KeyEvent, KeyModifiers};

use crate::remote::text::Client;
use crate::remote::{Stats, Target};
use reading::{History, Reading};
use view::View;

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
    let (sender, readings) = mpsc::channel();
    thread::spawn(move || {
        thread::sleep(interval);
        while sender.send(fetch(&mut client, &target)).is_ok() {
            thread::sleep(interval);
        }
    });

    let shown = ratatui::try_init().and_then(|screen| show(screen, &label, history, &readings));
    ratatui::restore();
    shown.map_err(|error| format!("cannot use the terminal: {error}"))
}

/// Connects if need be. After a failure, the next call starts on a new connection.
fn fetch(kept: &mut Option<Client>, target: &Target) -> io::Result<Reading> {
    let mut client = kept.take().map_or_else(|| Client::connect(target), Ok)?;
    // Asking a server under -X for its keys would add to the errors that it shows.
    let shows_keys = !client.stats("settings")?.is("dump_enabled", "no");
    let (general, taken) = (client.stats("")?, Instant::now());
    // An older server lacks some groups, and the rest is still worth showing.
    let mut group = |name| match client.stats(name) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(Stats::default()),
        other => other,
    };
    let reading = Reading {
        general,
        taken,
        loops: group("loops")?,
        errors: group("errors")?,
        unsupported: group("unsupported")?,
        latency: group("latency")?,
        slow_log: group("slowlog")?,
        hot_keys: shows_keys.then(|| group("hotkeys")).transpose()?,
        prefixes: shows_keys.then(|| group("prefixes")).transpose()?,
    };
    *kept = Some(client);
    Ok(reading)
}

fn show(
    mut screen: DefaultTerminal,
    label: &str,
    mut history: History,
    readings: &Receiver<io::Result<Reading>>,
) -> io::Result<()> {
    let mut view = View::default();
    loop {
        screen.draw(|frame| view.draw(frame, label, &history))?;
        loop {
            if event::poll(KEYBOARD_POLL)? {
                if event::read()?.as_key_press_event().is_some_and(|key| press(&mut view, key).is_break()) {
                    return Ok(());
                }
                break;
            }
            match readings.try_recv() {
                Ok(Ok(reading)) => history.add(reading),
                Ok(Err(error)) => history.trouble = Some(error.to_string()),
                Err(_) => continue,
            }
            break;
        }
    }
}

fn press(view: &mut View, key: KeyEvent) -> ControlFlow<()> {
    match key.code {
        KeyCode::Esc if view.explains => view.explains = false,
        KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return ControlFlow::Break(()),
        KeyCode::Char('q') | KeyCode::Esc => return ControlFlow::Break(()),
        KeyCode::Char('?' | 'h') => view.explains = !view.explains,
        KeyCode::Char(digit @ '1'..='3') => view.page = digit as usize - '1' as usize,
        KeyCode::Tab | KeyCode::Right => view.page = (view.page + 1) % view::PAGES.len(),
        KeyCode::BackTab | KeyCode::Left => view.page = (view.page + view::PAGES.len() - 1) % view::PAGES.len(),
        KeyCode::Char('s') => view.order += 1,
        _ => {}
    }
    ControlFlow::Continue(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;
    use crate::remote::TargetAddress;

    #[test]
    fn a_connection_is_kept_only_while_its_replies_are_in_step() {
        let cases = [
            ("END\r\n", true),
            ("CLIENT_ERROR listing keys is not allowed\r\n", true),
            ("STAT requests:1:key a\r\nsomething else\r\nEND\r\n", false),
        ];
        for (reply, is_kept) in cases {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let address = TargetAddress::Tcp(vec![listener.local_addr().unwrap()]);
            let target = Target { label: String::new(), address, tls: None, login: None };
            let server = thread::spawn(move || {
                let (mut server, _) = listener.accept().unwrap();
                write!(server, "{}{reply}{reply}", "END\r\n".repeat(8)).unwrap();
                server
            });
            let mut client = None;
            assert_eq!((fetch(&mut client, &target).is_ok(), client.is_some()), (is_kept, is_kept), "{reply:?}");
            server.join().unwrap();
        }
    }
}
