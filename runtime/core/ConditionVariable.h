// std::condition_variable, in a form that RHEL 9's libstdc++ has.
#ifndef SHIPLAP_RUNTIME_CORE_CONDITIONVARIABLE_H
#define SHIPLAP_RUNTIME_CORE_CONDITIONVARIABLE_H

#include <condition_variable>

// GLIBCXX 3.4.30 has a newer `wait`, which differs only for cancelled threads.
asm(".symver _ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE,"
    "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE@GLIBCXX_3.4.11");

#endif // SHIPLAP_RUNTIME_CORE_CONDITIONVARIABLE_H
