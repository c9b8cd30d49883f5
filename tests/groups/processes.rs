//! Members and publishers in other processes, which are killed and frozen.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use super::child::{Child, answer_lines, status_field};
use super::*;

// The script is never dropped, so a child whose input ends exits with its broker open.
crate::in_the_child!(|_| {
    let script = Box::leak(Box::<Script>::default());
    answer_lines(|line| script.obey(line));
});

#[derive(Default)]
struct Script {
    broker: Option<Broker>,
    member: Option<Arc<Mailbox>>,
    worker: Option<thread::JoinHandle<()>>,
    held: Vec<pubsub::OwnedMessage>,
}

impl Script {
    fn obey(&mut self, line: &str) -> String {
        let words: Vec<_> = line.split(' ').collect();
        let number = |place: usize| words[place].parse::<u64>().unwrap();
        let (broker, member) = (|| self.broker.as_ref().unwrap(), || self.member.clone().unwrap());
        match words[0] {
            "join" => self.broker.insert(Broker::connect(words[1]).unwrap()).on_error(|_, _| ()),
            "member" => {
                let options = pool().prefetch(number(1) as usize).max_messages(number(2) as usize);
                self.member = Some(subscribed(broker(), "jobs", options).into());
            }
            // A member for so many channels, with a bound in MiB.
            "impatient" => {
                let options = pool().block_timeout(Duration::from_millis(1)).max_bytes((number(2) << 20) as usize);
                let mailbox = broker().mailbox(options);
                (0..number(1)).for_each(|channel| _ = mailbox.subscribe(channel.to_string()).unwrap());
                self.member = Some(mailbox.into());
            }
            "large" => {
                let data = vec![0; number(2) as usize];
                (0..number(1)).for_each(|_| _ = broker().publish("0", &data).unwrap());
            }
            "count" => return drain(&member()).len().to_string(),
            "losses" => return (member().dropped() + member().gaps()).to_string(),
            "next" => return next(&member()).to_string(),
            "drain" => return format!("{:?}", drain(&member())),
            "hold" => self.held.push(member().receive().unwrap()),
            "sum" => return self.held[0].data().iter().map(|&byte| u64::from(byte)).sum::<u64>().to_string(),
            "heap" => return status_field("/proc/self/status", "RssAnon").to_string(),
            // It writes each number to a file as it begins the job.
            "work" => {
                let (member, pause) = (member(), Duration::from_micros(number(2)));
                let mut file = File::options().create(true).append(true).open(words[1]).unwrap();
                self.worker = Some(thread::spawn(move || {
                    while let Ok(message) = member.receive() {
                        file.write_all(&number_of(&message).to_le_bytes()).unwrap();
                        thread::sleep(pause);
                    }
                }));
            }
            "publish" => publish(broker(), number(1)..number(2)),
            "leave" => {
                self.member.take().inspect(|member| member.close());
                self.worker.take().map(|worker| worker.join().unwrap()).unwrap_or_default();
                self.broker = None;
            }
            // The forked child answers from now on.
            // SAFETY: the library lets a child go on, and the parent only sleeps.
            "fork" if unsafe { libc::fork() } != 0 => loop {
                thread::park();
            },
            "fork" => {}
            "rejoin" => broker().rejoin().unwrap(),
            other => panic!("no such command: {other}"),
        }
        "ok".into()
    }
}

impl Place {
    fn child(&self, commands: &[&str]) -> Child {
        let mut child = Child::start();
        child.obey(&format!("join {}", self.url()));
        commands.iter().for_each(|command| child.obey(command));
        child
    }

    fn log(&self, name: &str) -> PathBuf {
        let Self::Bus(path) = self else { unreachable!("processes meet on a bus") };
        path.join(format!("{name}.log"))
    }

    /// A process that works on jobs, each for so many microseconds, and writes their numbers to a log.
    fn working_child(&self, (prefetch, max_messages): (u64, u64), log: &str, pause: u64) -> Child {
        self.child(&[
            &format!("member {prefetch} {max_messages}"),
            &format!("work {} {pause}", self.log(log).display()),
        ])
    }

    fn done(&self, log: &str) -> Vec<u64> {
        std::fs::read(self.log(log)).unwrap().as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
    }
}

fn take(mailbox: &Mailbox, count: u64) -> Vec<u64> {
    (0..count).map(|_| next(mailbox)).collect()
}

#[test]
fn a_killed_member_loses_only_what_it_had_taken() {
    let place = Place::bus();
    let (broker, mut killed, survivor) = (place.join(), place.child(&["member 5 0"]), place.worker(pool()));
    publish(&broker, 0..20);
    assert_eq!(killed.number("next"), 0);
    drop(killed);
    assert_eq!(drain(&survivor), all(5..20));
}

#[test]
fn what_waits_for_a_last_member_that_is_killed_goes_to_its_successor() {
    let place = Place::bus();
    let (broker, killed) = (place.join(), place.child(&["member 1 0"]));
    publish(&broker, 0..20);
    drop(killed);
    eventually(|| broker.members() == Some(1));
    assert_eq!(broker.publish_confirmed("jobs", [0; 8], PATIENCE).unwrap(), 0);
    assert_eq!(take(&place.worker(pool()), 20), all(0..20));
}

#[test]
fn a_publisher_is_told_of_what_it_leaves_for_a_group_that_has_died_and_waits_for_that_no_longer() {
    let place = Place::bus();
    let (broker, killed) = (place.join(), place.child(&["member 1 4"]));
    let failures = failures_of(&broker);
    publish(&broker, 0..4);
    thread::scope(|scope| {
        scope.spawn(|| publish(&broker, 4..100));
        drop(killed);
    });
    drop(broker);
    let failure = failures.iter().find(|failure| failure.error() == Error::Dropped).unwrap();
    assert!(failure.text().contains("has no member left") && failure.text().ends_with("dropped: 4"), "{failure}");
}

#[test]
fn messages_wait_for_the_group_after_their_publisher_has_left_or_been_killed() {
    for commands in [&["publish 0 3000", "leave"][..], &["publish 0 3000"]] {
        let place = Place::bus();
        let member = place.worker(pool());
        drop(place.child(commands));
        assert_eq!(take(&member, 3000), all(0..3000));
    }
}

#[test]
fn a_member_that_was_frozen_for_the_whole_life_of_a_publisher_gets_its_messages() {
    let place = Place::bus();
    let mut member = place.child(&["member 1 0"]);
    member.freeze();
    publish(&place.join(), 0..100);
    member.thaw();
    assert_eq!((0..100).map(|_| member.number("next")).collect::<Vec<_>>(), all(0..100));
}

#[test]
fn a_newcomer_helps_with_what_a_publisher_that_has_gone_has_left_and_outlives_the_older_members() {
    let place = Place::bus();
    let older = place.child(&["member 1 0"]);
    publish(&place.join(), 0..100);
    let newcomer = place.worker(pool());
    assert_eq!(take(&newcomer, 99), all(0..99));
    // It may be killed while it takes over the last.
    drop(older);
    publish(&place.join(), 100..101);
    assert!(matches!(next(&newcomer), 99 | 100));
}

impl Place {
    fn traces(&self) -> usize {
        let Self::Bus(path) = self else { unreachable!("processes meet on a bus") };
        let names = std::fs::read_dir(path).unwrap().map(|entry| entry.unwrap().file_name());
        names.filter(|name| name.to_string_lossy().ends_with(".waiting")).count()
    }
}

#[test]
fn a_later_member_hears_that_messages_were_lost_with_all_who_could_reach_them() {
    for commands in [&["publish 0 100", "leave"][..], &["publish 0 100"]] {
        for (is_frozen, comes_before_the_kill) in [(false, false), (true, false), (true, true)] {
            let place = Place::bus();
            let killed = place.child(&["member 1 0"]);
            is_frozen.then(|| killed.freeze());
            drop(place.child(commands));
            let killed = comes_before_the_kill.then_some(killed);
            let (broker, (sender, gaps)) = (place.join(), mpsc::channel());
            let (failures, member) = (failures_of(&broker), broker.client_with_options(pool(), |_| panic!()));
            member.on_gap(move |count| sender.send(count).unwrap());
            member.subscribe("jobs").unwrap();
            drop(killed);
            assert_eq!(gaps.recv_timeout(PATIENCE), Ok(None));
            let failure = failures.recv_timeout(PATIENCE).unwrap();
            assert!(failure.error() == Error::Dropped && failure.text().contains("may have lost"), "{failure}");
            eventually(|| place.traces() == 0);
        }
    }
}

#[test]
fn a_group_that_was_idle_when_all_its_processes_were_killed_has_no_gap() {
    let place = Place::bus();
    let worker = place.worker(pool());
    let mut publisher = place.child(&[]);
    for numbers in [0..100, 100..200] {
        publisher.obey(&format!("publish {} {}", numbers.start, numbers.end));
        assert_eq!((place.traces(), take(&worker, 100)), (1, all(numbers)));
        eventually(|| place.traces() == 0);
    }
    drop((worker, publisher));
    let newcomer = place.worker(pool());
    assert_eq!((drain(&newcomer), newcomer.gaps()), (vec![], 0));
}

#[test]
fn messages_that_a_frozen_member_can_still_reach_are_no_gap_and_leave_no_trace() {
    for commands in [&["publish 0 100", "leave"][..], &["publish 0 100"]] {
        let place = Place::bus();
        let mut frozen = place.child(&["member 1 0"]);
        frozen.freeze();
        drop(place.child(commands));
        let newcomer = place.worker(pool());
        assert_eq!((drain(&newcomer), newcomer.gaps(), place.traces()), (vec![], 0, 1));
        frozen.thaw();
        assert_eq!(take(&newcomer, 100), all(0..100));
        frozen.obey("leave");
        assert_eq!((drain(&newcomer), newcomer.gaps()), (vec![], 0));
        eventually(|| place.traces() == 0);
    }
}

#[test]
fn what_a_frozen_group_pins_is_bounded_for_the_whole_process() {
    let place = Place::bus();
    let (broker, mut frozen, data) = (place.join(), place.child(&["impatient 10 32"]), vec![0; 1 << 20]);
    broker.on_error(|_, _| ());
    frozen.freeze();
    (0..300).for_each(|number| _ = broker.publish((number % 10).to_string(), &data).unwrap());
    frozen.thaw();
    let kept = frozen.number("count");
    assert!((100..=160).contains(&kept) && frozen.number("losses") == 300 - kept, "{kept}");
}

#[test]
fn what_departed_publishers_leave_for_a_frozen_group_is_bounded_and_the_rest_is_a_gap() {
    // Each of 14 publishers sends 24 MiB. They are killed after many messages, or leave after a single one.
    for (count, last_command) in [(96, None), (1, Some("leave"))] {
        let place = Place::bus();
        let mut frozen = place.child(&["impatient 1 256"]);
        frozen.freeze();
        for _ in 0..14 {
            let mut publisher = place.child(&[&format!("large {count} {}", (24 << 20) / count)]);
            last_command.inspect(|command| publisher.obey(command));
        }
        frozen.thaw();
        eventually(|| frozen.number("losses") > 0);
        let mut kept = 0;
        eventually(|| {
            kept += frozen.number("count");
            place.traces() <= 1
        });
        let mebibytes = (kept + frozen.number("count")) * 24 / count;
        assert!((160..=280).contains(&mebibytes), "{mebibytes}");
    }
}

#[test]
fn a_rolling_restart_of_every_member_loses_nothing_after_the_publisher_has_gone() {
    let place = Place::bus();
    let start = || place.child(&["member 16 0"]);
    let (mut members, mut seen) = (std::collections::VecDeque::from([start(), start()]), Vec::new());
    publish(&place.join(), 0..500);
    for _ in 0..6 {
        let mut oldest = members.pop_front().unwrap();
        seen.push(oldest.number("next"));
        oldest.obey("leave");
        members.push_back(start());
    }
    let last = place.worker(pool());
    members.into_iter().for_each(|mut member| member.obey("leave"));
    assert_eq!(sorted([seen, take(&last, 494)].concat()), all(0..500));
}

#[test]
fn members_that_are_frozen_while_they_wait_hold_up_neither_a_message_nor_a_stream() {
    let place = Place::bus();
    let (broker, frozen) = (place.join(), ["a", "b", "c"].map(|log| place.working_child((1, 4), log, 0)));
    frozen.iter().for_each(Child::freeze);
    let _member = place.working_child((1, 4), "done", 0);
    for number in 0..8 {
        publish(&broker, number..number + 1);
        eventually(|| place.done("done").len() as u64 > number);
    }
    publish(&broker, 8..2000);
    eventually(|| place.done("done").len() == 2000);
    frozen.iter().for_each(Child::thaw);
    assert_eq!(place.done("done"), all(0..2000));
}

#[test]
fn a_slower_member_gets_less_of_the_work() {
    let place = Place::bus();
    let (broker, mut slow, fast) = (place.join(), place.child(&["member 1 0"]), place.worker(pool()));
    publish(&broker, 0..1100);
    let rounds: Vec<_> = (0..100).map(|_| (slow.number("next"), take(&fast, 10))).collect();
    assert!(
        rounds.into_iter().zip((0..).step_by(11)).all(|(round, first)| round == (first, all(first + 1..first + 11)))
    );
}

#[test]
#[cfg_attr(pubsub_portable, ignore = "without the calls that macOS has, a sleeper looks every millisecond")]
fn one_job_at_a_time_does_not_wake_every_member() {
    const JOBS: u64 = 20;
    let place = Place::bus();
    let (broker, members) = (place.join(), [(); 8].map(|()| place.working_child((1, 0), "done", 0)));
    // A member that is woken and then not run is passed over, so the best of some rounds counts.
    let mut first = 0;
    eventually(|| {
        let before: u64 = members.iter().map(Child::wake_ups).sum();
        for number in first..first + JOBS {
            publish(&broker, number..number + 1);
            eventually(|| place.done("done").len() as u64 > number);
        }
        first += JOBS;
        members.iter().map(Child::wake_ups).sum::<u64>() - before < JOBS * 6
    });
}

#[test]
fn a_large_message_is_not_copied_and_stays_whole_while_it_is_held() {
    const LEN: usize = 16 << 20;
    let place = Place::bus();
    let (broker, mut holder, other) = (place.join(), place.child(&["member 1 0"]), place.worker(pool()));
    let before = holder.number("heap");
    broker.publish("jobs", vec![1; LEN]).unwrap();
    holder.obey("hold");
    assert!(holder.number("heap") < before + (LEN >> 11) as u64);
    holder.obey("leave");
    for _ in 0..4 {
        broker.publish("jobs", vec![2; LEN]).unwrap();
        next(&other);
    }
    drop(broker);
    assert_eq!(holder.number("sum"), LEN as u64);
}

#[test]
fn a_forked_child_does_not_get_what_its_parent_holds_and_is_a_member_once_it_has_rejoined() {
    let place = Place::bus();
    let (broker, mut member) = (place.join(), place.child(&["member 4 0"]));
    publish(&broker, 0..6);
    assert_eq!(member.number("next"), 0);
    member.obey("fork");
    assert_eq!(member.ask("drain"), "[]");
    member.obey("rejoin");
    assert_eq!([(); 2].map(|()| member.number("next")), [4, 5]);
}

#[test]
fn the_memory_of_a_backlog_is_given_back() {
    let place = Place::bus();
    let member = place.worker(pool().prefetch(256));
    let publisher = place.child(&["publish 0 200000"]);
    let full = publisher.status("RssShmem");
    assert!(full > 4000 && take(&member, 200_000) == all(0..200_000));
    eventually(|| publisher.status("RssShmem") < full / 8);
}

#[test]
fn no_message_comes_twice_and_few_are_lost_while_members_are_killed_frozen_and_restarted() {
    const PREFETCH: u64 = 8;
    let (place, mut random, is_over) = (Place::bus(), fastrand::Rng::with_seed(seed()), AtomicBool::new(false));
    let start =
        |random: &mut fastrand::Rng| place.working_child((random.u64(1..=PREFETCH), 300), "done", random.u64(..2) * 50);
    let (mut members, mut kills) = (Vec::from([(); 3].map(|()| start(&mut random))), 0);
    let (broker, anchor) = (place.join(), place.worker(pool().max_messages(300)));
    let published = thread::scope(|scope| {
        let publisher = scope.spawn(|| {
            let mut count = 0;
            while !is_over.load(SeqCst) {
                publish(&broker, count..count + 500);
                publish(&place.join(), count + 500..count + 600);
                count += 600;
            }
            count
        });
        for _ in 0..60 {
            let mut member = members.swap_remove(random.usize(..members.len()));
            match random.u8(..3) {
                0 => member.obey("leave"),
                1 => kills += 1,
                _ => {
                    member.freeze();
                    let done = place.done("done").len();
                    eventually(|| place.done("done").len() > done + 100);
                    member.thaw();
                    members.push(member);
                    continue;
                }
            }
            drop(member);
            members.push(start(&mut random));
        }
        is_over.store(true, SeqCst);
        publisher.join().unwrap()
    });
    members.into_iter().for_each(|mut member| member.obey("leave"));
    let mut seen = place.done("done");
    // Each may have been killed after taking a job and before logging it, and while it took one over.
    eventually(|| {
        seen.extend(drain(&anchor));
        seen.len() as u64 + kills * (PREFETCH + 1) >= published
    });
    assert!(sorted(seen).is_sorted_by(|one, next| one < next), "a message came twice");
}
