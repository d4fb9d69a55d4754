//! Most of `math`. Reading the arguments through Lua's C API costs as much as the work.

use std::cell::Cell;

use crate::sys::lua::{Frame, Native, Result, Value};

pub const FUNCTIONS: &[(&str, Native)] = &[
    ("abs", |frame| unary(frame, f64::abs)),
    ("ceil", |frame| unary(frame, f64::ceil)),
    ("floor", |frame| unary(frame, f64::floor)),
    ("sin", |frame| unary(frame, f64::sin)),
    ("cos", |frame| unary(frame, f64::cos)),
    ("tan", |frame| unary(frame, f64::tan)),
    ("asin", |frame| unary(frame, f64::asin)),
    ("acos", |frame| unary(frame, f64::acos)),
    ("atan", |frame| unary(frame, f64::atan)),
    ("sinh", |frame| unary(frame, f64::sinh)),
    ("cosh", |frame| unary(frame, f64::cosh)),
    ("tanh", |frame| unary(frame, f64::tanh)),
    ("exp", |frame| unary(frame, f64::exp)),
    ("log10", |frame| unary(frame, f64::log10)),
    ("log", |frame| unary(frame, f64::ln)),
    ("atan2", |frame| binary(frame, f64::atan2)),
    ("pow", |frame| binary(frame, f64::powf)),
    ("fmod", |frame| binary(frame, remainder)),
    ("sqrt", |frame| unary(frame, f64::sqrt)),
    ("max", |frame| extreme(frame, |number, best| number > best)),
    ("min", |frame| extreme(frame, |number, best| number < best)),
    ("random", random),
    ("randomseed", randomseed),
];

fn unary(frame: &Frame, apply: impl Fn(f64) -> f64) -> Result<usize> {
    frame.answer(Value::Number(apply(frame.number_at(1)?)))
}

fn binary(frame: &Frame, apply: impl Fn(f64, f64) -> f64) -> Result<usize> {
    frame.answer(Value::Number(apply(frame.number_at(1)?, frame.number_at(2)?)))
}

/// Dividing integers is several times quicker.
fn remainder(dividend: f64, divisor: f64) -> f64 {
    let (a, b) = (dividend as u32, divisor as u32);
    if f64::from(a) == dividend && f64::from(b) == divisor && a > 0 && b > 0 {
        (a % b).into()
    } else {
        dividend % divisor
    }
}

fn extreme(frame: &Frame, beats: impl Fn(f64, f64) -> bool) -> Result<usize> {
    let mut best = frame.number_at(1)?;
    for position in 2..frame.count() + 1 {
        let number = frame.number_at(position)?;
        best = if beats(number, best) { number } else { best };
    }
    frame.answer(Value::Number(best))
}

thread_local! {
    /// The state of POSIX's `lrand48`, so that a seed gives the numbers that it gives in Redis. Lua's own generator is
    /// shared by all threads, so one script would take numbers from another's sequence.
    static GENERATOR: Cell<u64> = Cell::new(fastrand::u64(..));
}

fn randomseed(frame: &mut Frame) -> Result<usize> {
    GENERATOR.set(u64::from(frame.integer_at(1)? as u32) << 16 | 0x330e);
    Ok(0)
}

fn random(frame: &mut Frame) -> Result<usize> {
    const RANGE: u32 = i32::MAX as u32;
    let state = GENERATOR.get().wrapping_mul(0x5_deec_e66d).wrapping_add(11) % (1 << 48);
    GENERATOR.set(state);
    let fraction = f64::from((state >> 17) as u32 % RANGE) / f64::from(RANGE);
    let (least, most) = match frame.count() {
        0 => return frame.answer(Value::Number(fraction)),
        1 => (1, frame.integer_at(1)? as i32),
        2 => (frame.integer_at(1)? as i32, frame.integer_at(2)? as i32),
        _ => return Err(frame.error("wrong number of arguments")),
    };
    if least > most {
        return Err(frame.bad_argument(frame.count(), "interval is empty"));
    }
    let offset = fraction * (f64::from(most) - f64::from(least) + 1.0);
    frame.answer(Value::Number((i64::from(least) + offset as i64) as f64))
}
