//! Carries the settings that clients have changed. The others follow the command line, or the new program's defaults.

use crate::handover::{Fields, Record};
use crate::instance::Instance;
use crate::instance::settings::{SETTINGS, Setting};
use crate::protocol::resp::{parse_setting, show_setting};

/// A value for each of [`SETTINGS`].
pub struct Baseline(Vec<i64>);

impl Baseline {
    pub fn of(instance: &Instance) -> Self {
        Self(SETTINGS.iter().map(|setting| (setting.read)(instance)).collect())
    }
}

/// Records the present value of each setting that differs from any of the baselines, in `CONFIG SET`'s words.
pub fn describe(instance: &Instance, baselines: &[&Baseline], record: &mut Record) {
    for (at, setting) in SETTINGS.iter().enumerate() {
        let value = (setting.read)(instance);
        if baselines.iter().any(|baseline| baseline.0[at] != value) {
            record.put_record("setting", |record| {
                _ = record.put("name", setting.name).put("value", show_setting(setting, value))
            });
        }
    }
}

pub fn inherit(instance: &Instance, fields: Fields) -> Result<(), String> {
    for changed in fields.records("setting") {
        let name = changed.text("name");
        let Some(setting) = Setting::named(name.as_bytes()) else {
            log::warn!("this version has no setting {name:?}, so its value is dropped");
            continue;
        };
        let write = |value| if (setting.read)(instance) == value { Ok(()) } else { (setting.write)(instance, value) };
        parse_setting(setting, changed.bytes("value"))
            .and_then(write)
            .map_err(|reason| format!("it cannot set {name} to {}: {reason}", changed.text("value")))?;
    }
    Ok(())
}
