//! The flags for the settings that can change while the server runs, made from their table.

use clap::{Arg, ArgMatches, Args, Command, Error, FromArgMatches};

use super::values;
use crate::instance::broker::EventClasses;
use crate::instance::settings::{SETTINGS, Setting, Values};

/// The values that were given, or that the flags have by default.
pub struct Changeable(pub Vec<(&'static Setting, i64)>);

/// Reads a setting's value as the command line writes it.
pub fn parse(setting: &Setting, value: &str) -> Result<i64, String> {
    let range = setting.values.range();
    match setting.values {
        Values::Bytes => values::memory_limit(value).map(|bytes| bytes.try_into().unwrap_or(i64::MAX)),
        Values::Names(names) => {
            let named = names.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
            let all = || names.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
            named.map(|&(_, value)| value).ok_or_else(|| format!("it must be one of {}", all()))
        }
        Values::EventClasses => Ok(EventClasses::parse(value.as_bytes())?.0.into()),
        _ => values::between(*range.start(), *range.end())(value),
    }
}

impl Args for Changeable {
    fn augment_args(command: Command) -> Command {
        command.args(SETTINGS.iter().filter_map(|setting| {
            let flag = setting.flag.as_ref()?;
            let named = Arg::new(setting.name).short(flag.short).long(flag.long).env(flag.variable);
            let described = named.value_name(flag.value_name).help_heading(flag.heading).help(flag.help);
            let parser = move |value: &str| parse(setting, value);
            Some(described.default_value(flag.default).allow_negative_numbers(true).value_parser(parser))
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Changeable {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let with_flags = SETTINGS.iter().filter(|setting| setting.flag.is_some());
        Ok(Self(with_flags.filter_map(|setting| Some((setting, *matches.get_one(setting.name)?))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::instance::Instance;

    #[test]
    fn the_defaults_in_the_help_are_those_of_the_configuration() {
        let instance = Instance::new(Config { loops: 1, ..Config::default() });
        for setting in SETTINGS {
            if let Some(default) = setting.flag.as_ref().and_then(|flag| flag.default) {
                assert_eq!(parse(setting, default), Ok((setting.read)(&instance)), "{}", setting.name);
            }
        }
    }
}
