//! Programs that would be unsound must not compile, and for the right reason.

#[test]
fn unsound_programs_do_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}

#[test]
fn handles_cross_threads() {
    fn crosses<T: Send + Sync + 'static>() {}
    crosses::<nccl::Comm>();
    crosses::<nccl::Buffer<f32>>();
    crosses::<nccl::Window<f32>>();
    crosses::<nccl::DevComm>();
    crosses::<nccl::Completion>();
    crosses::<nccl::Error>();
}
