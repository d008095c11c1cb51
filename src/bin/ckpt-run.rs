fn main() -> std::process::ExitCode {
    ckpt::ckpt_run()
}
