//! Running one scenario through every schedule within a bound.

use std::fmt::Debug;
use std::io::Write;
use std::sync::{Arc, Mutex, Once};

use loom::thread::JoinHandle;

use super::stand_ins::{Fences, collect_at_once, quarantine, run_thread_destructors};

const STACK_WORDS: usize = 1 << 15;
const MAX_STEPS: usize = 10_000;

/// Runs `scenario` with up to `preemptions` switches away from a thread that could have gone on, or
/// as many as `LOOM_MAX_PREEMPTIONS` says. Between them the runs must give each of `outcomes` and
/// nothing else, which shows that the race really went each way.
pub fn check<T: PartialEq + Debug + Send + 'static>(preemptions: usize, outcomes: &[T], scenario: fn() -> T) {
    explore(Fences::EveryThread, preemptions, outcomes, scenario);
}

/// [`check`], on a system that has `membarrier` and on one that lacks it.
pub fn check_both_fences<T: PartialEq + Debug + Send + 'static>(
    preemptions: usize,
    outcomes: &[T],
    scenario: fn() -> T,
) {
    explore(Fences::EveryThread, preemptions, outcomes, scenario);
    explore(Fences::OwnThread, preemptions, outcomes, scenario);
}

/// [`check_both_fences`], with garbage freed as early as it may be.
pub fn check_freeing<T: PartialEq + Debug + Send + 'static>(preemptions: usize, outcomes: &[T], scenario: fn() -> T) {
    collect_at_once(true);
    check_both_fences(preemptions, outcomes, scenario);
    collect_at_once(false);
}

fn explore<T: PartialEq + Debug + Send + 'static>(
    fences: Fences,
    preemptions: usize,
    outcomes: &[T],
    scenario: fn() -> T,
) {
    // The library's statics are shared by all the models of this process.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap();
    // Once, because loom's coroutines wrap the hook to keep their own panics from it.
    static HOOK: Once = Once::new();
    HOOK.call_once(exit_on_panic);
    fences.choose();

    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = MAX_STEPS;
    let tally = Arc::new(Mutex::new((0, Vec::new())));
    let shared = tally.clone();
    builder.check(move || {
        // Loom's first thread has too small a stack for a broker.
        let outcome = quarantine(|| spawn(scenario).join().unwrap());
        let (runs, seen) = &mut *shared.lock().unwrap();
        *runs += 1;
        if !seen.contains(&outcome) {
            seen.push(outcome);
        }
    });

    let (runs, seen) = &*tally.lock().unwrap();
    println!("{runs} runs with {fences:?}");
    assert!(seen.iter().all(|outcome| outcomes.contains(outcome)), "a forbidden outcome is among {seen:?}");
    assert!(outcomes.iter().all(|outcome| seen.contains(outcome)), "the only outcomes were {seen:?}");
}

/// The broker would catch a callback's panic, and loom cannot unwind through the broker's destructors.
fn exit_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        let (thread, fences) = (std::thread::current(), Fences::chosen());
        // Not `eprintln`, whose output the test harness would hold back.
        let _ = writeln!(std::io::stderr(), "\n{} failed with {fences:?}: {panic}", thread.name().unwrap_or_default());
        std::process::exit(1);
    }));
}

/// Starts a thread of the model, which ends with its thread-local destructors as a real one does.
pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let run = move || {
        let result = work();
        run_thread_destructors();
        result
    };
    loom::thread::Builder::new().stack_size(STACK_WORDS).spawn(run).unwrap()
}
