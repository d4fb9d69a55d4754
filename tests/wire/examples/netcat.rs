//! Tells what is typed from what is answered in a session of text commands, where nothing marks the difference.
//!
//! A wrong guess cannot hide a fault. It sends a reply or waits for a request, and the example fails.

const COMMANDS: &str = "get gets gat gats delete incr decr touch flush_all mg md ma mn me stats lru_crawler \
    cache_memlimit verbosity version quit delete_prefix set_expt get_expt out routingdump mklhash nodelist whoami";
const COMMANDS_WITH_DATA: &str = "set add replace append prepend cas ms map_set map_value?";
const ROMA_FAMILIES: [&str; 3] = ["alist_", "map_", "mapcount_"];
const LIST_COMMANDS_WITHOUT_DATA: &str =
    "at first last shift pop length empty? delete_at clear gets gets_with_time to_s to_json";

/// What the lines so far say about the next one.
#[derive(Clone, Copy, Default)]
pub enum Next {
    #[default]
    RequestOrReply,
    TypedData,
    RepliedData,
}

impl Next {
    /// Takes the session's next line, and tells whether the user typed it.
    pub fn is_typed(&mut self, line: &str) -> bool {
        let name = line.split(' ').next().unwrap_or_default();
        let typed;
        (typed, *self) = match *self {
            Next::TypedData => (true, Next::RequestOrReply),
            Next::RepliedData => (false, Next::RequestOrReply),
            _ if matches!(name, "VALUE" | "VA") => (false, Next::RepliedData),
            _ if takes_data(name, line) => (true, Next::TypedData),
            _ => {
                let is_romas = ROMA_FAMILIES.iter().any(|family| name.starts_with(family));
                (is_romas || among(COMMANDS, name), Next::RequestOrReply)
            }
        };
        typed
    }
}

fn takes_data(name: &str, line: &str) -> bool {
    match name.split_once('_') {
        Some(("alist", rest)) => !among(LIST_COMMANDS_WITHOUT_DATA, rest),
        Some(("mapcount", _)) => line.split(' ').count() > 3,
        _ => among(COMMANDS_WITH_DATA, name),
    }
}

fn among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}
