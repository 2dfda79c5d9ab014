# Included in llama.cpp's build by install.sh, whose flags turn optimisation off. This turns it
# back on for what runs at every token, so that the server is as fast and builds much sooner.

function(optimise target level)
    get_target_property(folder ${target} SOURCE_DIR)
    list(TRANSFORM ARGN PREPEND ${folder}/)
    set_source_files_properties(${ARGN} TARGET_DIRECTORY ${target}
        PROPERTIES COMPILE_OPTIONS ${level} SKIP_PRECOMPILE_HEADERS ON)
endfunction()

function(optimise_hot_code)
    target_compile_options(ggml-base PRIVATE -O3)
    target_compile_options(ggml-cpu PRIVATE -O3)
    optimise(llama -O3 llama-sampler.cpp)
    optimise(llama -O2 llama-batch.cpp llama-context.cpp llama-graph.cpp llama-hparams.cpp
        llama-kv-cache.cpp)
    optimise(llama-common -O3 sampling.cpp speculative.cpp ngram-map.cpp ngram-mod.cpp)
    optimise(server-context -O1 server-context.cpp)
    foreach(target llama llama-common mtmd)
        foreach(header algorithm fstream functional map memory regex set sstream unordered_map)
            target_precompile_headers(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:<${header}$<ANGLE-R>>)
        endforeach()
    endforeach()
endfunction()

cmake_language(DEFER CALL optimise_hot_code)
