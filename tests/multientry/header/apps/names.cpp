// A second translation unit with counter.h, and with a header full of awkward names.

#include <cassert>
#include <cerrno>

#define signals public
#include "awkward.h"
#include "counter.h"
#include "show.h"

#ifndef signals
#error "The header did not put the app's macro back."
#endif
#undef signals

#ifdef INJECTED
#error "A user's text became code."
#endif

void names(const std::string& path) {
  auto awkward = Awkward::load(path);
  show("calls", awkward->class_2());
  show("calls", awkward->class_());
  show("calls", awkward->cafe_());
  show("calls", awkward->cafe());
  show("calls", awkward->load_());
  show("calls", awkward->errno_());
  show("calls", awkward->EOF_());
  show("calls", awkward->linux_());
  show("calls", awkward->assert_());
  show("calls", awkward->Awkward_());
  show("calls", awkward->Tensor_());
  show("calls", awkward->std());
  show("calls", awkward->u6b65());
  show("calls", awkward->item_2_b());
  show("calls", awkward->LINE_());
  show("calls", awkward->signals());
  show("calls", awkward->define_INJECTED());

  auto one = executorch::extension::make_tensor_ptr({1.0f});
  auto mixed = awkward->mix(one, one, 2, 3.0);
  show("fields", mixed->new_);
  show("fields", mixed->a_b);
  show("fields", mixed->a_b_);
  show("text", awkward->text());
  const auto values = awkward->snapshot();
  for (const auto& [name, value] : *values) show("buffers", name);
  show("other file", Counter::load(path).error());
}
