use std::sync::atomic::AtomicUsize;

use super::*;

const LIMIT_BYTES: usize = 4 << 20;

/// Runs source whose `...` is the native.
fn run(frame: &mut Frame, source: &str, native: Native) -> Result<()> {
    frame.compile(source.as_bytes(), c"=test")?;
    frame.push(Value::Function(frame.function(native, [])?))?;
    frame.call(1)
}

fn show(value: Value) -> String {
    match value {
        Value::Boolean(truth) => truth.to_string(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => text.escape_ascii().to_string(),
        Value::Table(table) => {
            let entries: Vec<_> = table.entries().map(|(key, value)| show(key) + "=" + &show(value)).collect();
            format!("{{{}}}", entries.join(","))
        }
        other => other.type_name().into(),
    }
}

#[test]
fn values_that_lua_made_are_read_as_they_are() {
    let cases = [
        ("return {1.5, 'a\\0b', true, nil, {false}, f = type}", r"{1=1.5,2=a\x00b,3=true,5={1=false},f=function}"),
        ("return ('ab'):rep(20) == ('a' .. 'b'):rep(19) .. 'ab'", "true"),
        ("local t = {} for i = 1, 9999 do t['k' .. i] = i end collectgarbage() return t.k77", "77"),
    ];
    let mut lua = Lua::new(LIMIT_BYTES);
    for (source, expected) in cases {
        let shown = lua.enter(|| true, |frame| run(frame, source, |_| Ok(0)).map(|()| show(frame.last())));
        assert_eq!(shown.as_deref(), Ok(expected), "{source}");
    }
}

#[test]
fn a_library_is_inlined_only_where_a_field_is_taken_from_it() {
    let long_list = format!("local t = {{{}}} return #t .. math.pi", "1,".repeat(30_000));
    let cases = [
        ("return math.pi .. math[('p'):rep(1) .. 'i'] .. type(math.pi)", false, "33.1415926535898number"),
        ("local function inner() return math.pi end collectgarbage() return inner()", false, "3"),
        ("local kept = math return kept.pi > 3", false, "true"),
        ("return ({pi = 4} or math).pi .. (nil or math).pi", false, "43"),
        ("local function inner() assigned = 1 end return math.pi", true, "3"),
        (&long_list, false, "300003"),
    ];
    let mut lua = Lua::new(LIMIT_BYTES);
    for (source, assigns_globals, expected) in cases {
        let inline_and_run = |frame: &mut Frame| {
            run(frame, "return {math = {pi = 3}}", |_| Ok(0))?;
            frame.compile(source.as_bytes(), c"=test")?;
            let (Value::Table(libraries), Value::Function(function)) = (frame.get(1), frame.get(2)) else { panic!() };
            let assigns = frame.inline_libraries(function, libraries);
            frame.call(2).map(|()| (assigns, show(frame.last())))
        };
        assert_eq!(lua.enter(|| true, inline_and_run), Ok((assigns_globals, expected.into())), "{source:.60}");
    }
}

#[test]
fn a_native_drops_what_it_owns_however_it_fails() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    struct Owned;
    impl Drop for Owned {
        fn drop(&mut self) {
            DROPS.fetch_add(1, Relaxed);
        }
    }
    let native: Native = |frame| {
        let _owned = Owned;
        match frame.get(1) {
            Value::Function(_) => frame.call(1)?,
            Value::Number(len) => _ = frame.string(&vec![0; len as usize])?,
            Value::Table(table) => (1..).try_for_each(|key| frame.set_at(table, -key, Value::Null))?,
            Value::Boolean(_) => (0..).try_for_each(|_| frame.push(Value::Nil))?,
            key => frame.set(frame.globals(), key, key)?,
        }
        Ok(0)
    };
    let cases = [("error", false), ("2^23", true), ("{}", true), ("true", false), ("nil", false)];
    for (number, (argument, is_out_of_memory)) in cases.into_iter().enumerate() {
        let mut lua = Lua::new(LIMIT_BYTES);
        let outcome =
            lua.enter(|| true, |frame| (run(frame, &format!("(...)({argument})"), native), frame.is_out_of_memory()));
        assert_eq!(outcome, (Err(Exit::Error), is_out_of_memory), "{argument}");
        assert_eq!(DROPS.load(Relaxed), number + 1, "{argument}");
        assert!(lua.used_bytes() <= LIMIT_BYTES, "{argument}");
    }
}

#[test]
fn endless_work_is_stopped_with_or_without_a_timer() {
    let spin: Native = |frame| loop {
        frame.poll()?;
    };
    for has_timer in [true, false] {
        let mut lua = Lua::with_ticker(LIMIT_BYTES, has_timer.then(|| Ticker::start().expect("a timer")));
        for source in ["while true do end", "for i = 1, 1/0 do end", "(...)()"] {
            assert_eq!(lua.enter(|| false, |frame| run(frame, source, spin)), Err(Exit::Error), "{source}");
        }
    }
}
