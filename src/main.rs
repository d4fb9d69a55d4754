fn main() -> std::process::ExitCode {
    ostia::cli::main()
}
