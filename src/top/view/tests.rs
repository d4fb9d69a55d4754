use std::time::{Duration, Instant};

use ratatui::Terminal;
use ratatui::backend::TestBackend;

use super::*;
use crate::remote::Stats;

fn two_seconds_of_history() -> History {
    let mut history = History::default();
    let taken = Instant::now();
    history.add(Reading {
        taken,
        general: Stats::of("total_commands=1000 get_hits=100 evictions=50"),
        loops: Stats::of("0:busy_seconds=1 0:connections=1"),
        errors: Stats::of("resp:ERR=2"),
        unsupported: Stats::default(),
        latency: Stats::of("samples=5000 within_ns:250=5000 within_ns:2500=5000 within_ns:10000=5000"),
        slow_log: Stats::default(),
        hot_keys: None,
        prefixes: None,
    });
    history.add(Reading {
        taken: taken + Duration::from_secs(2),
        general: Stats::of(
            "total_commands=6000 get_hits=400 get_misses=100 evictions=0 uptime=3725 time=1065 longest_turn_us=41000 \
             total_malloced=1048576 compression_saved_bytes=2097152 limit_maxbytes=67108864 hit_ratio_recent=0.7 \
             hit_ratio_at_half_memory=0.6 hit_ratio_at_2x_memory=0.8 hit_ratio_at_4x_memory=0.9",
        ),
        loops: Stats::of("0:busy_seconds=1.5 0:connections=7"),
        errors: Stats::of("resp:ERR=6 text:CLIENT_ERROR=10"),
        unsupported: Stats::of("resp:zadd=4"),
        latency: Stats::of(
            "samples=6000 within_ns:250=5400 within_ns:2500=5900 within_ns:10000=5995 \
             slow_requests=1 slow_threshold_us=10000",
        ),
        slow_log: Stats::of(
            "1:time=1000 1:duration_us=40500 1:lock_wait_us=40100 1:command=get 1:key=k 1:addr=10.0.0.1:5",
        ),
        hot_keys: Some(Stats::of("bytes:1:key=user:1 bytes:1:db=3 bytes:1:per_second=2048")),
        prefixes: Some(Stats::of(
            "1:pattern=user:*:profile 1:memory_bytes=3072 1:items=12 1:requests_per_second=1500 1:hit_ratio=0.25 \
             2:pattern=* 2:memory_bytes=1024 2:requests_per_second=2000 2:evictions_per_second=3",
        )),
    });
    history
}

/// Its words, with one space between them.
fn screen(view: &View, history: &History, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| view.draw(frame, "a", history)).unwrap();
    let text = terminal.backend().to_string();
    assert_eq!(text.lines().count(), usize::from(height));
    text.replace(['│', '"'], " ").split_whitespace().collect::<Vec<_>>().join(" ")
}

fn small_screen(view: View) -> String {
    screen(&view, &two_seconds_of_history(), 80, 24)
}

#[test]
fn every_figure_fits_80_by_24() {
    let overview = [
        "up 1:02:05",
        "7 errors/s 0.5 slow/s",
        "Requests 2.5k/s",
        "Hit ratio 75.0%",
        "Evictions 0/s",
        "1.0MiB of 64.0MiB",
        "compression x3.0",
        "90.0%",
        "25.0%",
        "[db 3] user:1 2.0KiB/s",
    ];
    let prefixes = ["user:*:profile 3.0KiB 75.0% 12 1.5k 25.0% 0 * 1.0KiB 25.0% 0 2.0k - 3"];
    let latency = [
        "50% ≤2.5µs text CLIENT_ERROR 10 resp zadd 4",
        "99% ≤10.0µs resp ERR 6",
        "99.9% longer",
        "longest turn 41.0ms",
        "1 of 10.0ms or more",
        "0:01:05 40.5ms 40.1ms get k 10.0.0.1:5",
    ];
    for (page, expected) in [&overview[..], &prefixes, &latency].into_iter().enumerate() {
        let screen = small_screen(View { page, ..View::default() });
        expected.iter().for_each(|text| assert!(screen.contains(text), "{text:?} is missing from\n{screen}"));
    }
}

#[test]
fn each_legend_fits_80_by_24_and_uses_the_words_of_its_page() {
    for (page, (_, legend)) in PAGES.into_iter().enumerate() {
        let [figures, explained] = [false, true].map(|explains| small_screen(View { page, explains, order: 0 }));
        for (names, meaning) in legend {
            assert!(explained.contains(meaning), "{meaning:?} is missing from\n{explained}");
            assert!(names.split(", ").all(|name| figures.contains(name)), "{names:?} is missing from\n{figures}");
        }
    }
}

#[test]
fn prefixes_can_be_sorted_and_may_be_hidden() {
    let sorted = small_screen(View { page: 1, explains: false, order: 1 });
    assert!(sorted.contains("by requests") && sorted.contains("2.0k - 3 user:*:profile"), "{sorted}");
    let mut history = two_seconds_of_history();
    history.latest.as_mut().unwrap().prefixes = None;
    assert!(screen(&View { page: 1, ..View::default() }, &history, 80, 24).contains("hides its keys"));
}

#[test]
fn a_long_prefix_keeps_both_its_ends() {
    let mut history = two_seconds_of_history();
    history.latest.as_mut().unwrap().prefixes = Some(Stats::of(&format!("1:pattern=start:{}:end:*", "a".repeat(60))));
    let screen = screen(&View { page: 1, ..View::default() }, &history, 80, 24);
    assert!(screen.contains("start:aaaaaaaaaa…aaaaaaaaaa:end:* 0B"), "{screen}");
}

#[test]
fn any_terminal_size_can_be_drawn() {
    for (width, height) in [(1, 1), (3, 40), (20, 5), (300, 100)] {
        for (page, explains) in (0..PAGES.len()).flat_map(|page| [(page, false), (page, true)]) {
            screen(&View { page, explains, order: 0 }, &two_seconds_of_history(), width, height);
        }
    }
}
