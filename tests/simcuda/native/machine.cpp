#include "machine.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace sim {
namespace {

// Work that is due this soon is done at once. Behind a longer queue it really is done late,
// inside some later call, so that a race between streams gives wrong values as on a card.
constexpr Seconds kSoon = 1e-3;

void spin_until(Seconds time) {
  while (now() < time) {
  }
}

}  // namespace

Counts sim_counts;
Settings sim_settings;

Rehearsal*& rehearsal() {
  static thread_local Rehearsal* current = nullptr;
  return current;
}

Seconds now() {
  return std::chrono::duration<Seconds>(std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

Machine& Machine::get() {
  static Machine* machine = new Machine;  // never destroyed, since torch frees memory at exit
  return *machine;
}

Machine::Machine() {
  const char* count = std::getenv("SIMCUDA_CARDS");
  cards_.resize(count ? std::atoi(count) : 2);
  for (int card = 0; card < card_count(); ++card) create_stream(card);
  // A child may still ask NVML, and the thread that held the lock is not there to release it.
  pthread_atfork(nullptr, nullptr, [] { new (&get().mutex_) std::recursive_mutex; });
}

std::array<unsigned char, 16> Machine::uuid(int card) {
  std::array<unsigned char, 16> bytes;
  bytes.fill(0x50 + card);
  return bytes;
}

void Machine::create_context(int card) {
  std::lock_guard lock(mutex_);
  cards_[card].has_context = true;
}

bool Machine::has_context(int card) {
  std::lock_guard lock(mutex_);
  return cards_[card].has_context;
}

void* Machine::allocate(size_t bytes, int place) {
  std::lock_guard lock(mutex_);
  if (place != kPinned && memory_used(place) + bytes > t4::kMemory) return nullptr;
  // Pages that are never written cost nothing, so the host needs less memory than the cards have.
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (address == MAP_FAILED) return nullptr;
  if (place != kPinned) {
    madvise(address, bytes, MADV_DONTFORK);
    cards_[place].allocated += bytes;
  }
  allocations_[static_cast<char*>(address)] = {bytes, place};
  return address;
}

void Machine::release(void* address) {
  std::lock_guard lock(mutex_);
  auto [bytes, place] = allocations_.extract(static_cast<char*>(address)).mapped();
  if (place != kPinned) cards_[place].allocated -= bytes;
  munmap(address, bytes);
}

int Machine::place_of(const void* address) {
  std::lock_guard lock(mutex_);
  auto* byte = static_cast<const char*>(address);
  auto after = allocations_.upper_bound(byte);
  if (after == allocations_.begin()) return kPageable;
  auto& [start, allocation] = *std::prev(after);
  return byte < start + allocation.bytes ? allocation.place : kPageable;
}

size_t Machine::memory_used(int card) {
  std::lock_guard lock(mutex_);
  return cards_[card].allocated + (cards_[card].has_context ? t4::kContextMemory : 0);
}

Stream& Machine::default_stream(int card) {
  std::lock_guard lock(mutex_);
  return cards_[card].streams.front();
}

Stream& Machine::create_stream(int card) {
  std::lock_guard lock(mutex_);
  return cards_[card].streams.emplace_back(Stream{.card = card});
}

Seconds Machine::free_at(const Stream& stream) {
  std::lock_guard lock(mutex_);
  return stream.free_at;
}

Seconds Machine::free_at(int card) {
  std::lock_guard lock(mutex_);
  return std::ranges::max_element(cards_[card].streams, {}, &Stream::free_at)->free_at;
}

void Machine::hold_until(Stream& stream, Seconds time) {
  std::lock_guard lock(mutex_);
  stream.free_at = std::max(stream.free_at, time);
}

void Machine::occupy(Stream& stream, Engine engine, Seconds duration, int launches) {
  std::unique_lock lock(mutex_);
  if (stream.capture) {
    stream.capture->duration += duration;
    return;
  }
  Seconds called = now(), begin = std::max(called, stream.free_at);
  stream.free_at = begin + duration;
  if (engine == Engine::kCompute) note_busy(cards_[stream.card], {begin, stream.free_at});

  auto& in_flight = stream.in_flight;
  in_flight.insert(in_flight.end(), launches, stream.free_at);
  if (!in_flight.empty()) in_flight.back() = stream.free_at;  // an operator adds its time last
  Seconds returns = called + launches * t4::kLaunchCall;
  while (!in_flight.empty() && (in_flight.front() < called || in_flight.size() > t4::kQueueDepth)) {
    returns = std::max(returns, in_flight.front());
    in_flight.pop_front();
  }
  lock.unlock();
  spin_until(returns);
}

void Machine::launch(Stream& stream, int kernels, Seconds duration) {
  sim_counts.launches += kernels;
  if (rehearsal()) rehearsal()->launches += kernels;
  occupy(stream, Engine::kCompute, duration + kernels * t4::kShortestKernel, kernels);
}

void Machine::enqueue(Stream& stream, Work work) {
  std::lock_guard lock(mutex_);
  if (stream.capture) return stream.capture->work.push_back(std::move(work));
  Seconds time = now();
  stream.free_at = std::max(time, stream.free_at);
  agenda_.emplace(stream.free_at, std::move(work));
  catch_up(stream.free_at < time + kSoon ? stream.free_at : time);
}

void Machine::catch_up(Seconds time) {
  std::lock_guard lock(mutex_);
  if (std::exchange(is_catching_up_, true)) return;
  while (!agenda_.empty() && agenda_.begin()->first <= time) {
    try {
      agenda_.extract(agenda_.begin()).mapped()();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "simcuda: a kernel failed: %.300s\n", error.what());
      has_failed_ = true;
    }
  }
  is_catching_up_ = false;
}

bool Machine::wait_until(Seconds time) {
  catch_up(time);
  spin_until(time);
  std::lock_guard lock(mutex_);
  return !std::exchange(has_failed_, false);
}

void Machine::note_busy(Card& card, Interval interval) {
  auto& busy = card.busy;
  if (!busy.empty() && busy.back().end == interval.begin) {
    busy.back().end = interval.end;
  } else {
    busy.push_back(interval);
  }
  Seconds forgotten = now() - 2 * t4::kUtilizationPeriod;
  while (!busy.empty() && busy.front().end < forgotten) busy.pop_front();
}

double Machine::utilization(int card) {
  std::unique_lock lock(mutex_);
  std::vector<Interval> busy(cards_[card].busy.begin(), cards_[card].busy.end());
  lock.unlock();
  std::ranges::sort(busy, {}, &Interval::begin);  // streams overlap
  Seconds end = static_cast<long>(now() / t4::kUtilizationPeriod) * t4::kUtilizationPeriod;
  Seconds counted_to = end - t4::kUtilizationPeriod, total = 0;
  for (auto interval : busy) {
    Seconds from = std::max(interval.begin, counted_to), to = std::min(interval.end, end);
    if (from < to) {
      total += to - from;
      counted_to = to;
    }
  }
  return total / t4::kUtilizationPeriod;
}

}  // namespace sim
